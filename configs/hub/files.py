"""The files of a Hugging Face model, from a folder or the Hub. None of them is ever run."""

import contextlib
import difflib
import json
import re
from collections.abc import Iterable
from typing import Any

from ...common.errors import InputError
from ...common.paths import Path, as_path
from ...common.run_files import is_run_folder
from ...common.storage import children

# The ways in which a folder holds a tokenizer, best first.
TOKENIZER_FILES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("vocab.txt",))


class _NoSuchFile(InputError):
    pass


def is_hub_name(name: str) -> bool:
    looks_like_one = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not name.endswith(".json")
    return bool(looks_like_one) and not as_path(name).exists()


def fetch(name: str, needed: Iterable[str], optional: Iterable[str] = (), *, key: str) -> Path:
    """The folder that holds those files, once they are downloaded. `key` is what to blame."""
    if not is_hub_name(name):
        return as_path(name)
    if runs := _runs_meant(name):
        raise InputError(f"{key}: there is no folder {name}. The runs beside it are {', '.join(runs[:8])}.")
    from huggingface_hub import errors, hf_hub_download

    file, found, refusal = "", [], InputError
    try:
        for file in needed:
            found.append(hf_hub_download(name, file))
        for file in optional:
            with contextlib.suppress(errors.EntryNotFoundError):
                found.append(hf_hub_download(name, file))
        return as_path(found[0]).parent
    except errors.GatedRepoError:
        problem = "is gated. Accept its terms on huggingface.co and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a path nor a Hugging Face model. Check the name, or set HF_TOKEN"
    except errors.RemoteEntryNotFoundError:
        problem = f"has no {file}. Save it again with a recent Transformers, and name that folder"
        refusal = _NoSuchFile
    except Exception as error:  # Those of the HTTP client share no narrower base with the library's own.
        problem = f"is no folder here, and the Hub gave no {file} ({type(error).__name__}). "
        problem += "Check the name and the network"
        # Offline, a file that the model lacks looks like one that was never downloaded.
        refusal = _NoSuchFile if isinstance(error, errors.EntryNotFoundError) else InputError
    raise refusal(f"{key}: {name} {problem}.")


def fetch_tokenizer(name: str, *, key: str) -> Path | None:
    """The first file of the best set in `TOKENIZER_FILES` that the model has."""
    for files in TOKENIZER_FILES:
        with contextlib.suppress(_NoSuchFile):
            folder = fetch(name, files, key=key)
            if all((folder / file).exists() for file in files):
                return folder / files[0]
    return None


def listed(name: str, folder: str, suffix: str) -> list[str]:
    """The files in a folder of a model on the Hub. Without an answer there are none to add to those at hand."""
    from huggingface_hub import list_repo_tree

    try:
        return [each.path for each in list_repo_tree(name, folder) if each.path.endswith(suffix)]
    except Exception:  # The errors of the HTTP client and of the library share no narrower base.
        return []


def _runs_meant(name: str) -> list[str]:
    """A name in a folder of runs, or close to a run's, is a slip. `gpt2` beside a run `gpt2-tuned` is not."""
    top, _, inside = name.partition("/")
    here = [each.name for each in children(as_path("."))]
    if not inside:
        runs = [each for each in here if name not in each]
        return [
            each for each in difflib.get_close_matches(name, runs, cutoff=0.8) if is_run_folder(as_path(each))
        ]
    near = [f"{each}/{inside}" for each in difflib.get_close_matches(top, here, cutoff=0.8)]
    return [each.name for each in children(as_path(top)) if is_run_folder(each)] or [
        each for each in near if is_run_folder(as_path(each))
    ]


def read_json(file: Path, key: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(file.read_bytes()) if file.exists() else {}
    except (OSError, ValueError) as error:
        raise InputError(f"{file}: cannot be read as JSON ({error}). Check {key}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{file}: holds no JSON object. Check {key}.")
    return content


def read_text(file: Path, key: str) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"{file}: cannot be read as UTF-8 ({error}). Check {key}.") from None
