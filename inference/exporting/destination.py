"""The folder that an export fills. It holds nothing else, and one that was left unfinished can be filled again."""

import contextlib
import re
from collections.abc import Iterator

from ...common.errors import InputError, reason_of
from ...common.paths import Path
from ...common.storage import children, make_folder

_UNFINISHED = ".unfinished-meshrun-export"
_OF_AN_EXPORT = re.compile(
    r"\.?((adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|tokenizer\.json|chat_template\.jinja"
    r"|(adapter_|generation_|preprocessor_|tokenizer_)?config\.json)(\.draft)?"
)


def check_destination(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a new folder.")
    if others := sorted(set(children(folder)) - set(_left_behind(folder))):
        raise InputError(
            f"{folder} is not empty: it holds {others[0].name}. Name a new folder, such as {folder / 'exported'}."
        )


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[None]:
    existed = folder.exists()
    try:
        make_folder(folder)
        for file in _left_behind(folder):
            if file.name != _UNFINISHED:
                file.unlink()
        (folder / _UNFINISHED).write_bytes(b"")
        yield
        (folder / _UNFINISHED).unlink()
    except InputError:
        # Damage may show only in the last shard. What was written until then is of no use.
        for file in _left_behind(folder):
            file.unlink()
        if not existed and not children(folder) and folder.exists():
            folder.rmtree()
        raise
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder} ({reason_of(error)}). Name a writable folder with room."
        ) from None


def _left_behind(folder: Path) -> list[Path]:
    files = children(folder)
    if folder / _UNFINISHED not in files:
        return []
    return [file for file in files if file.name == _UNFINISHED or _OF_AN_EXPORT.fullmatch(file.name)]
