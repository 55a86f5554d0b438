"""Lists and opens a source's files where they are not on a disk."""

from typing import IO, cast

from ..common.paths import as_path


def open_file(path: str) -> IO[bytes]:
    return cast(IO[bytes], as_path(path).open("rb"))


def match_remote(pattern: str) -> list[tuple[str, int, str]]:
    """Each file's path, its size, and a text that changes whenever its content does."""
    # epath has no `**`, and would spend a request on each file's size.
    import fsspec

    store = fsspec.filesystem("gcs", use_listings_cache=False)
    found = {}
    for match, info in store.glob(pattern, detail=True).items():
        found |= store.find(match, detail=True) if info["type"] == "directory" else {match: info}
    # Names that the pattern spells out count even when hidden, as they do on a disk.
    spelt_out = set(pattern.split("/"))
    return [
        (f"gs://{name}", int(info["size"]), str(info.get("generation") or info.get("mtime")))
        for name, info in found.items()
        if info["type"] == "file" and not name.endswith("/")
        if not any(part.startswith(".") and part not in spelt_out for part in name.split("/"))
    ]


def unpinned(path: str) -> str:
    return path
