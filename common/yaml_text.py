"""YAML to plain containers. Scalars stay text, and the schema gives them their types.

YAML's own guesses would make `1e-4` a string, the folder `2025-01-01` a date and the name `no` a boolean.
"""

from typing import Any, ClassVar

import yaml

from .errors import InputError
from .paths import Path, as_path

MAX_BYTES = 64 * 1024
# With every default spelt out, what meshrun writes is many times what a user may.
MAX_STORED_BYTES = 256 * MAX_BYTES
MAX_VALUES = 50_000


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # pyright: ignore[reportIncompatibleVariableOverride]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_yaml(path: str | Path, title: str, remedy: str, most_bytes: int = MAX_BYTES) -> Any:
    try:
        with as_path(path).open("rb") as file:
            return parse_yaml(file.read(most_bytes + 1), str(path), most_bytes)
    except OSError as error:
        raise InputError(f"Cannot read {title}: {error.strerror}. {remedy}") from None


def parse_yaml(text: str | bytes, origin: str, most_bytes: int = MAX_BYTES) -> Any:
    if len(text) > most_bytes:
        raise InputError(f"{origin} is over the limit of {most_bytes // 1024:,} KiB for a config. Is it one?")
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_nodes(root, origin, most=max(MAX_VALUES, len(text) // 2))
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{origin}, line {line}: {error.problem}. Indent with spaces, and quote text that starts with "
            "* or holds ': '."
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{origin}: {str(error).splitlines()[0]}. Save it as YAML, in UTF-8.") from None
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply to be a config.") from None


def _check_nodes(root: yaml.Node, origin: str, most: int) -> None:
    """Refuses repeated keys, where YAML keeps the last in silence, and aliases that expand without end."""
    pending = [root]
    for node in pending:
        if len(pending) > most:
            raise InputError(f"{origin} expands to more than {most:,} values. Use fewer aliases.")
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        line = key.start_mark.line + 1
                        raise InputError(f"{origin}, line {line}: `{key.value}` is set twice. Keep one.")
                    seen.add(key.value)
                pending.append(value)
