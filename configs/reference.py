"""Writes docs/config.md from the schema: `python -m meshrun.configs.reference`."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from ..common.yaml_text import MAX_BYTES, MAX_VALUES
from .data import Source
from .families import FAMILIES, CustomConfig
from .loading import PRESETS
from .model import LoraConfig, ModelConfig
from .model.rope import RopeScaling
from .optimizer import WeightGroup
from .scaling import Scaling
from .schema import RunConfig
from .section import Section
from .task import Reward

_INTRODUCTION = f"""\
# Config reference

<!-- Generated from configs/ by `make docs`. Edit the schema, not this page. -->

A config is a YAML file or the name of a preset. Later sources win: the defaults below, the preset or file named
by `extends` (relative to the file that names it), the file itself, then `key=value` overrides.

```sh
meshrun config gpt2-124m model.layers=6 optimizer.lr=3e-4 'mesh={{data: 2, tensor: 4}}'
```

- A file changes a section key by key. An override replaces exactly what it names, so `mesh.tensor=4` changes one
  axis and `mesh={{tensor: 4}}` the whole section. `data.train.1.weight=2` reaches into a list.
- An override's value is read as YAML if it is `null` or starts with a bracket, a brace or a quote. Any other
  value is taken as it is, and the key decides whether that is a number or text.
- `run.steps`, `run.epochs` or `run.tokens` replaces the other two from an earlier source. Two of them in one file, or
  among the overrides, are refused.
- Paths of data and runs are relative to the working directory.
- A config may have {MAX_BYTES // 1024} KiB, and {MAX_VALUES:,} values once its aliases are expanded.
  A run's own `config.yaml` may have 16 MiB.
"""


def render() -> str:
    return "\n".join(_lines()) + "\n"


def _lines() -> Iterator[str]:
    yield from (_INTRODUCTION, "## Presets", "", "| preset | what it is |", "|---|---|")
    for name, path in PRESETS.items():
        yield f"| `{name}` | {path.read_text().splitlines()[0].removeprefix('# ')} |"
    for name, field in RunConfig.model_fields.items():
        schema: Any = field.annotation
        yield from _table(f"## {name}", schema)
        if name == "model":
            yield from _table("### lora", LoraConfig)
            for family, shape in (FAMILIES | {"module:Class": CustomConfig}).items():
                yield from _table(f"### family: {family}", shape, _parents(shape) or [ModelConfig])
            yield from _table("### rope_scaling", RopeScaling)
        if name == "task":
            yield from _table("### A reward", Reward)
        if name == "optimizer":
            yield from _table("### A group", WeightGroup)
        if name == "data":
            yield from _table("### A source", Source)
    yield from _table("## scaling", Scaling)


def _parents(shape: type[Section]) -> list[type[Section]]:
    """The nearest families that it descends from."""
    older = [each for each in shape.__mro__[1:] if each in FAMILIES.values()]
    return [
        each for each in older if not any(other is not each and issubclass(other, each) for other in older)
    ]


def _table(title: str, schema: type[Section], beyond: Sequence[type[Section]] = ()) -> Iterator[str]:
    parents = " and ".join(f"`{name}`" for name, family in FAMILIES.items() if family in beyond)
    yield from (
        "",
        title,
        "",
        _one_line(schema.__doc__) + (f" It has the keys of {parents}." if parents else ""),
    )
    if rows := list(_rows(schema, beyond)):
        yield from ("", "| key | default | meaning |", "|---|---|---|", *rows)


def _rows(schema: type[Section], beyond: Sequence[type[Section]]) -> Iterator[str]:
    for key, field in schema.model_fields.items():
        inherited = [parent.model_fields[key].default for parent in beyond if key in parent.model_fields]
        if field.description and field.default not in inherited:
            default = "" if field.is_required() else f"`{json.dumps(field.default).replace('"', '')}`"
            yield f"| `{key}` | {default} | {_choices(field)}{_one_line(field.description)} |"


def _choices(field: FieldInfo) -> str:
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    return f"One of {', '.join(f'`{choice}`' for choice in choices)}. " if len(choices) > 1 else ""


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split())


if __name__ == "__main__":
    print(render(), end="")
