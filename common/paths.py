"""One path type for local disks, `gs://` and `s3://`. It also carries the names of data on `hf://`."""

import contextlib
import os
import re
from typing import Any

from etils.epath import Path, backend, gpath

from .errors import InputError

__all__ = ["HUB_DATASET", "Path", "as_path", "file_system", "is_remote", "same_folder", "user_cache"]

HUB_DATASET = re.compile(
    r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?P<inside>/.*)?"
)


def file_system(path: str | os.PathLike[str]) -> Any:
    """fsspec's, for a path in a bucket."""
    text = os.fspath(path)
    if text.startswith("hf://"):
        raise InputError(
            f"{text}: hf:// serves only for data.train and data.eval. Keep runs and caches on a disk, gs:// or "
            "s3://, and name a model or a tokenizer as OWNER/NAME."
        )
    if text.startswith("s3://"):
        from . import s3  # botocore takes half a second to import.

        return s3.file_system()
    return backend.fsspec_backend.fs(text)


class _Backend(backend._FileSystemSpecBackend):
    def fs(self, path: Any) -> Any:
        return file_system(path)


# Orbax and JAX make paths of their own, so a subclass of Path would not do.
gpath._PREFIX_TO_BACKEND.update(s3=_Backend(), hf=_Backend())

# Wherever TensorFlow is installed, as on Colab and Kaggle, etils would use its files and errors in place of gcsfs's.
os.environ["EPATH_USE_TF"] = "0"
with contextlib.suppress(AttributeError):  # A notebook may have had it decide already.
    gpath._is_tf_installed.cache_clear()


def is_remote(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith(("gs://", "s3://", "hf://"))


def as_path(path: str | os.PathLike[str]) -> Path:
    """An absolute path: Orbax refuses relative ones, and they mean something else on another host."""
    text = os.fspath(path)
    if text.startswith("hf://") and not HUB_DATASET.fullmatch(text):
        raise InputError(
            f"{text}: hf:// serves only for data, as hf://datasets/OWNER/NAME[@REVISION]/FILES. "
            "Name a model or a tokenizer as OWNER/NAME."
        )
    if is_remote(text):
        if not text.split("/")[2]:
            raise InputError(f"{text} names no bucket. Write {text[:5]}BUCKET/FOLDER.")
        return Path(text)
    if "://" in text:
        raise InputError(f"{text}: meshrun reads local paths, gs://, s3:// and hf:// only. Copy it to one.")
    local = os.path.abspath(os.path.expanduser(text))
    if (top := local.split("/")[1]) in ("s3", "hf"):  # etils spells s3://bucket as /s3/bucket.
        raise InputError(f"{local} would be taken for a path on {top}://. Link to /{top} under another name.")
    return Path(local)


def user_cache() -> Path:
    return as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "meshrun"


def same_folder(a: str | os.PathLike[str], b: str | os.PathLike[str]) -> bool:
    """Also through links and other mounts."""
    with contextlib.suppress(OSError):
        return os.fspath(a) == os.fspath(b) or os.path.samefile(a, b)
    return False
