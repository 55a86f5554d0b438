"""One path type for local disks and `gs://`."""

import contextlib
import os

from etils.epath import Path, gpath

from .errors import InputError

__all__ = ["Path", "as_path", "is_remote", "same_folder", "user_cache"]

# Wherever TensorFlow is installed, as on Colab and Kaggle, etils would use its files and errors in place of gcsfs's.
os.environ["EPATH_USE_TF"] = "0"
with contextlib.suppress(AttributeError):  # A notebook may have had it decide already.
    gpath._is_tf_installed.cache_clear()


def is_remote(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


def as_path(path: str | os.PathLike[str]) -> Path:
    """An absolute path: Orbax refuses relative ones, and they mean something else on another host."""
    text = os.fspath(path)
    if is_remote(text):
        return Path(text)
    if "://" in text:
        raise InputError(f"{text}: meshrun reads local paths and gs:// only. Mount or copy this storage.")
    return Path(os.path.abspath(os.path.expanduser(text)))


def user_cache() -> Path:
    return as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "meshrun"


def same_folder(a: str | os.PathLike[str], b: str | os.PathLike[str]) -> bool:
    """Also through links and other mounts."""
    with contextlib.suppress(OSError):
        return os.fspath(a) == os.fspath(b) or os.path.samefile(a, b)
    return False
