"""Exits with 0 if this interpreter has just the versions in the given file. Runs on hosts, without meshrun."""

import sys
from importlib.metadata import version
from pathlib import Path

if __name__ == "__main__":
    # Each line is NAME==VERSION, or a bare name. A missing package raises, which is a mismatch too.
    pins = [line.partition("==") for line in Path(sys.argv[1]).read_text().split()]
    differs = any(version(name.partition("[")[0]) != wanted and wanted for name, _, wanted in pins)
    sys.exit(differs or sys.version_info < (3, 12))
