"""Site settings: what is true of a cluster whatever runs on it, in a file that serves every launch."""

import os
import re
from typing import Any

from pydantic import Field, ValidationError, field_validator

from ..common.errors import InputError
from ..common.paths import as_path
from ..common.yaml_text import read_yaml
from ..configs.messages import first_problem, suggest
from ..configs.section import Section, Text
from ..journal.faults import DEFAULT_SECRETS

DEFAULT_SITE = "~/.config/meshrun/site.yaml"
_SECRET = re.compile(r"TOKEN$|SECRET|PASSWORD|_KEY$")


class Site(Section):
    """Keys for every launcher. Each launcher's own are in a section of its name."""

    env: dict[str, str] = Field(default_factory=dict)
    """Environment variables of every process. They show in scripts and manifests."""
    secrets: tuple[Text, ...] = DEFAULT_SECRETS
    """Names of variables to pass on from your shell without writing them anywhere."""
    setup: tuple[Text, ...] = ()
    """Bash commands that each host runs first, such as `module load cuda`."""
    python: Text | None = None
    """An interpreter on the hosts that has meshrun's dependencies, to use as it is."""
    extras: tuple[Text, ...] = ()
    """Extras of meshrun for a host that has to install: `cuda`, `rocm` or `tpu`. The config adds its own."""
    include: tuple[Text, ...] = ()
    """Files and folders to ship besides the Python modules of the working directory."""
    ssh: dict[str, Any] = Field(default_factory=dict)
    slurm: dict[str, Any] = Field(default_factory=dict)
    k8s: dict[str, Any] = Field(default_factory=dict)
    tpu: dict[str, Any] = Field(default_factory=dict)

    @field_validator("env", "secrets")
    @classmethod
    def _variable_names(cls, names: Any) -> Any:
        for name in names:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError(f"{name!r} cannot be the name of an environment variable")
            if isinstance(names, dict) and looks_secret(name):
                raise ValueError(
                    f"{name} would show in scripts. List it under `secrets`, and set it in your shell"
                )
        return names


def looks_secret(name: str) -> bool:
    return bool(_SECRET.search(name))


def load_site(name: str | None) -> Site:
    """The named file, or that in `MESHRUN_SITE`, or the default one if it exists."""
    name = name or os.environ.get("MESHRUN_SITE")
    path = as_path(name or DEFAULT_SITE)
    if not name and not path.exists():
        return Site()
    tree = read_yaml(path, f"the site file {path}", "Check --site.")
    return validated(Site, tree or {}, str(path))


def validated[S: Section](schema: type[S], values: Any, origin: str) -> S:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        kind, key, sentence = first_problem(error)
    if kind == "missing":
        raise InputError(
            f"{origin} needs --{key.replace('_', '-')}, or `{key}` in its section of the site file."
        )
    if kind == "extra_forbidden":
        hint = suggest(key, schema.model_fields) or f" The settings are {', '.join(schema.model_fields)}."
        sentence = f"{key} is not a setting.{hint}"
    raise InputError(f"{origin}: {sentence}")
