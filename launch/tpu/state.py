"""What a job on TPUs leaves for `status`, `logs` and `stop`. A run folder may be anyone's, so all is checked."""

import json
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from ...common.errors import InputError
from ...common.paths import as_path
from ...common.storage import fresh, write_atomically
from ..agent.board import checked_launch
from ..launcher import Handle


class Ticket(NamedTuple):
    """The handle in `launch.json`."""

    run_dir: str
    owner: Annotated[str, Field(pattern=r"^[a-z][-a-z0-9]*$")]
    project: Annotated[str, Field(pattern=r"^[a-z0-9][-a-z0-9.:]*$")]


class State(NamedTuple):
    """`RUN/tpu.json`, which the run's latest supervisor writes."""

    supervisor: str
    """Names a `Board` of the supervisor's own, for its heartbeat, a request to stop, and the outcome."""
    host: str
    pid: Annotated[int, Field(ge=0, lt=2**31)]
    job: str
    """A digest of the code, arguments and slice."""
    ours: bool
    """Whether the slice is this run's to create and delete."""
    agents: str = ""
    """Names the `Board` of the latest agents."""
    detail: str = ""

    def save(self, run_dir: str) -> None:
        write_atomically(as_path(run_dir) / "tpu.json", [json.dumps(self._asdict()).encode()])


def ticket_of(handle: Handle) -> Ticket:
    return _checked(Ticket, json.dumps({key: handle.get(key) for key in Ticket._fields}), "launch.json")


def load_state(run_dir: str) -> State | None:
    if not (path := fresh(as_path(run_dir) / "tpu.json")).exists():
        return None
    state = _checked(State, path.read_bytes(), path)
    for launch in (state.supervisor, *filter(None, [state.agents])):
        checked_launch(launch)
    return state


def _checked[T](kind: type[T], text: str | bytes, origin: Any) -> T:
    try:
        return TypeAdapter(kind).validate_json(text)
    except ValidationError as error:
        keys = ", ".join(repr(key) for problem in error.errors() for key in problem["loc"])
        raise InputError(
            f"{origin} is damaged{keys and f' at {keys}'}. Delete it once its job has ended. "
            "`gcloud compute tpus queued-resources list` shows the slices that you still hold."
        ) from None
