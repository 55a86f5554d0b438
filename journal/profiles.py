"""How a running job is asked for a profile, and how its answer reads."""

import contextlib
import textwrap

from ..common.storage import fresh, make_folder, write_atomically
from ..configs.run import MOST_PROFILED_STEPS
from .folder import RunFolder
from .lines import Row


def leave_request(folder: RunFolder, steps: int) -> None:
    make_folder(folder.profiles_path)
    write_atomically(folder.profiles_path / "request", [f"{steps}\n".encode()])


def take_request(folder: RunFolder) -> int | None:
    """How many steps are wanted."""
    with contextlib.suppress(Exception):  # Absent, or failing storage, which is the saver's to report.
        text = fresh(path := folder.profiles_path / "request").read_text()
        path.unlink()
        return min(max(int(text), 1), MOST_PROFILED_STEPS)
    return None


def describe(profile: Row) -> str:
    """`profile` is the event of that name."""

    def listed(shares: dict[str, float]) -> str:
        return ", ".join(f"{name} {share:.0%}" for name, share in shares.items())

    first, last = profile["first"], profile["last"]
    lines = [
        f"Steps {first} to {last} took {profile['seconds'] / (last - first + 1):.3g} s each, "
        f"bound by {profile['bound']}: {listed(profile['shares'])}.",
        textwrap.fill(f"By part: {listed(profile['scopes'])}.", 110, subsequent_indent="  "),
        "The costliest operations, over all layers:",
        *(
            f"{each['share']:7.1%}  {each['kind']:14}{each['scope']:15}{each['label']}"
            for each in profile["operations"]
        ),
        profile["advice"],
        f"The trace is in {profile['path']}.",
    ]
    return "\n".join(lines)
