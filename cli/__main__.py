"""The program's entry. It imports nothing heavy before it has decided whether to start over."""

import gc
import os
import sys
from typing import NoReturn


def main() -> NoReturn:
    # XLA's CPU back end maps its scratch memory afresh at every step, and huge pages spare it most of the page
    # faults. glibc reads this setting only when a process starts.
    if (
        sys.platform == "linux"
        and sys.argv[1:2] in (["train"], ["sweep"])
        and "GLIBC_TUNABLES" not in os.environ
    ):
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})
    gc.set_threshold(100_000)  # Imports and tracing make a million objects, and little garbage.
    from .main import run_and_exit

    run_and_exit()


if __name__ == "__main__":
    main()
