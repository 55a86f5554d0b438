"""Prints the keys, flags, presets and Python calls of the installed meshrun. At a release, keep that as a file."""

import argparse
import inspect
import json
import pkgutil

from meshrun.cli.main import build_parser
from meshrun.configs import RunConfig
from meshrun.configs.data import Source
from meshrun.configs.families import FAMILIES, OwnConfig
from meshrun.configs.families.llama import RopeScaling
from meshrun.configs.loading import PRESETS
from meshrun.configs.model import LoraConfig
from meshrun.launch import LAUNCHERS, launcher_class

CALLS = ["configs:load_config", "trainer:train", "trainer:sample", "trainer:layout", "planner:plan"]


def keys():
    schemas = {name: field.annotation for name, field in RunConfig.model_fields.items() if name != "model"}
    schemas |= {f"model({name})": schema for name, schema in (FAMILIES | {"own": OwnConfig}).items()}
    schemas |= {"source": Source, "lora": LoraConfig, "rope_scaling": RopeScaling}
    schemas |= {f"site({name})": launcher_class(name).Settings for name in LAUNCHERS}
    for section, schema in schemas.items():
        for key, field in schema.model_fields.items():
            default = (
                "required"
                if field.is_required()
                else json.dumps(field.get_default(call_default_factory=True))
            )
            yield f"key {section}.{key} = {default}"


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
        elif "--help" not in action.option_strings:
            for flag in action.option_strings or [action.dest]:
                yield from (
                    f"flag {parser.prog} {flag} {choice}".strip() for choice in action.choices or [""]
                )


def calls():
    for name in CALLS:
        for place, each in enumerate(
            inspect.signature(pkgutil.resolve_name(f"meshrun.{name}")).parameters.values()
        ):
            where = "by name" if each.kind == each.KEYWORD_ONLY else place
            yield f"call {name} {where}: {each.name}" + (
                "" if each.default is each.empty else f" = {each.default!r}"
            )


def surface():
    return [*keys(), *flags(build_parser()), *calls(), *(f"preset {name}" for name in PRESETS)]


if __name__ == "__main__":
    print("\n".join(surface()))
