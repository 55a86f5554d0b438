"""Jobs on plain hosts."""

# The scripts that `--dry-run` prints, and that users keep, import these from here.
from .launcher import abandon, await_gone, record

__all__ = ["abandon", "await_gone", "record"]
