"""A run's journal and trackers, fed as the trainer feeds them."""

import contextlib
from dataclasses import dataclass

from meshrun.configs import load_config
from meshrun.journal import Journal, RunFolder
from meshrun.journal.trackers import Trackers


@dataclass
class Tracked:
    journal: Journal
    trackers: Trackers
    complaints: list[str]

    def rewind(self, step):
        self.journal.rewind(step)
        self.trackers.rewind(step)

    def log(self, *steps, **values):
        for step in steps:
            self.journal.metrics({"step": step} | values)
            self.trackers.metrics({"step": step} | values)


@contextlib.contextmanager
def tracked(path, *overrides, step=0):
    folder, config, complaints = RunFolder(path), load_config("quickstart", overrides), []
    with Journal(folder) as journal, Trackers(folder, config, complaints.append) as trackers:
        run = Tracked(journal, trackers, complaints)
        run.rewind(step)
        yield run


def reader(run):
    """What TensorBoard's server reads a folder with."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return EventAccumulator(str(run / "tensorboard"), tensor_size_guidance={"scalars": 0})


def curves(reader):
    points = {tag: reader.Tensors(tag) for tag in reader.Reload().Tags()["tensors"]}
    return {
        tag: [(p.step, p.tensor_proto.float_val[0]) for p in some] for tag, some in points.items() if some
    }
