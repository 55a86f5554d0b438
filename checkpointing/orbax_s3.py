"""Lets Orbax store arrays on `s3://`.

It takes every path but `gs://` for a local one, in three private functions that build TensorStore's spec.
With those extended it treats S3 as it does Cloud Storage, and writes the same files as anywhere else.
"""

import functools
from collections.abc import Callable
from typing import Any

from ..common.paths import Path

# Orbax's size for Cloud Storage. TensorStore sends a file in one request, and S3 takes at most 5 GB in one.
_FILE_BYTES = 400 << 20


def prepare(path: Path) -> int | None:
    """Call it before Orbax gets the path. Returns the size of data files that suits it, if that is not Orbax's."""
    if not str(path).startswith("s3://"):
        return None
    _extend_orbax()
    return _FILE_BYTES


@functools.cache
def _extend_orbax() -> None:
    from orbax.checkpoint._src.path import gcs_utils
    from orbax.checkpoint._src.serialization import tensorstore_utils

    from ..common import s3_kvstore

    _on_s3(tensorstore_utils, "_normalize_path", lambda path: path.rstrip("/"))
    _on_s3(tensorstore_utils, "_use_gcs_driver", lambda _: True)
    _on_s3(gcs_utils, "get_kvstore_for_gcs", lambda path: s3_kvstore.spec(*path.split("/", 3)[2:]))
    # In a spec, they would give each array a store of its own, and all would contend for one manifest.
    for context in (tensorstore_utils._BASE_TS_CONTEXT, tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT):
        context.update(s3_kvstore.resources())


def _on_s3(module: Any, name: str, ours: Callable[[str], Any]) -> None:
    theirs = getattr(module, name)
    setattr(module, name, lambda path: ours(str(path)) if str(path).startswith("s3://") else theirs(path))
