"""Exits with 0 if this interpreter has just the versions in the given file. Runs on hosts, without meshrun."""

import re
import sys
from importlib.metadata import version
from pathlib import Path

if __name__ == "__main__":
    # Each line is NAME==VERSION, or has bounds for the installer. A missing package raises: a mismatch too.
    pins = [line.partition("==") for line in Path(sys.argv[1]).read_text().split()]
    differs = any(version(re.split(r"[^\w.-]", name)[0]) != wanted and wanted for name, _, wanted in pins)
    sys.exit(differs or sys.version_info < (3, 12))
