import os

import pytest

from meshrun.common.paths import Path
from meshrun.common.storage import write_atomically
from meshrun.corpus.remote import match_remote, open_file

pytestmark = pytest.mark.integration


def test_patterns_match_and_files_are_read_by_range():
    check_patterns(Path("gs://bucket"))


def check_patterns(bucket):
    large = os.urandom(3 << 20)
    names = ["a.txt", "b[1].txt", "b1.txt", ".hidden.txt", "sub.txt/c.json", "deep/er/d.txt"]
    for name in names:
        write_atomically(bucket / "data" / name, [large if name == "a.txt" else b"x"])
    write_atomically(bucket / "data2/e.txt", [b"x"])

    def matched(pattern):
        return {path.removeprefix(f"{bucket}/data/") for path, _, _ in match_remote(f"{bucket}/{pattern}")}

    assert matched("data") == matched("data/") == matched("data/**") == set(names)
    assert matched("data/*.txt") == set(names[:-1])
    assert matched("data/b[1].txt") == {"b[1].txt"}
    assert matched("data/b[0-9].txt") == {"b1.txt"}
    assert matched("data/*/*/*.txt") == {"deep/er/d.txt"}
    assert matched("absent") == matched("absent/*") == matched("data/a") == set()
    ((path, size, version),) = match_remote(f"{bucket}/data/a.txt")
    with open_file(path) as file:
        assert (file.seek(-9, os.SEEK_END), file.read()) == (size - 9, large[-9:])
        assert (file.seek(0), file.read()) == (0, large)
    write_atomically(Path(path), [large[::-1]])
    assert match_remote(path)[0][2] != version
