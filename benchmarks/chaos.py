"""Does a run lose anything to faults, and what do the guards cost? Real processes, signals and files.

    python benchmarks/chaos.py [faults] [flips] [kills] [guards] [healthy] [--seed 0]

Each trial prints its figures, and the exit status is 1 if any misses its bound. All take 20 minutes on two cores.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest.mock import patch

from meshrun.checkpointing.arrays import read_checked
from meshrun.checkpointing.checksums import Checksummer
from meshrun.models.sharded import ShardedModel
from meshrun.sharding.placement import stored_shapes
from meshrun.trainer.step import TrainStep
from meshrun.trainer.trainer import Trainer

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
import orbax.checkpoint as ocp
import psutil
from against_peers import SHAPES

from meshrun.checkpointing.info import find_info, load_info
from meshrun.checkpointing.tiers import to_host
from meshrun.configs import load_config
from meshrun.journal import Damaged, RunFolder
from meshrun.journal.goodput import read_goodput
from meshrun.journal.lines import last_rows
from meshrun.journal.lock import RunLock
from meshrun.trainer import train
from meshrun.trainer.recovery.watchdog import Watchdog

SMALL = [
    "model={layers: 2, d_model: 64, heads: 4, kv_heads: 2, mlp_dim: 128, dropout: 0.1}",
    *("data.seq_len=32", "data.batch_size=8", "data.eval=null"),
]
SHAPE_S = [*SHAPES["S"], "data.eval=null", "step.precision=f32"]
ORDINARY = {"start", "save", "end"}


class Job:
    """`meshrun launch local` with two processes."""

    def __init__(self, run: Path, *words: str) -> None:
        self.run, self.folder = run, RunFolder(run)
        command = [Path(sys.executable).with_name("meshrun"), "launch", "local", "--processes=2"]
        with open(f"{run}.log", "w") as log:
            self.launcher = subprocess.Popen(
                [*command, "--cpu-devices=1", *words, f"run.dir={run}"], cwd=run.parent, stderr=log
            )

    def step(self) -> int:
        return max((row["step"] for row in last_rows(self.folder.metrics_path)), default=0)

    def events(self) -> Counter[str]:
        return Counter(event["event"] for event in self.folder.events())

    def workers(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return [
                each for each in psutil.Process(self.launcher.pid).children() if "train" in each.cmdline()
            ]
        return []

    def saving(self) -> bool:
        return any(not (each / "meshrun.json").exists() for each in self.run.glob("checkpoints/*[05]"))

    def await_(self, condition: Callable[[], object], pause: float = 0.02) -> None:
        while not condition():
            if self.launcher.poll() is not None:
                sys.exit(f"The job ended early:\n{Path(f'{self.run}.log').read_text()[-4000:]}")
            time.sleep(pause)

    def finish(self) -> None:
        if self.launcher.wait():
            sys.exit(f"The job failed:\n{Path(f'{self.run}.log').read_text()[-4000:]}")


def damage(checkpoint: Path, rng: random.Random) -> str:
    """Half the time any file is as likely as another, and half the time any byte."""
    files = sorted(path for path in checkpoint.rglob("*") if path.is_file() and path.stat().st_size)
    (path,) = rng.choices(files, [path.stat().st_size for path in files] if rng.random() < 0.5 else None)
    content = bytearray(path.read_bytes())
    place, kind = rng.randrange(len(content)), rng.choice(["flip", "flip", "truncation"])
    content[place] ^= 1 << rng.randrange(8)
    path.write_bytes(content if kind == "flip" else content[:place])
    return kind


def stored_bytes(checkpoint: Path) -> list[bytes]:
    """By way of plain Orbax."""
    handler = ocp.PyTreeCheckpointer()
    like = handler.metadata(checkpoint).item_metadata.tree
    arguments = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), like)
    return [array.tobytes() for array in jax.tree.leaves(handler.restore(checkpoint, restore_args=arguments))]


def faults(scratch: Path, rng: random.Random, count: int = 50) -> Iterator[tuple[str, bool]]:
    steps, dealt = 20 * count + 100, Counter()
    keys = [*SMALL, f"run.steps={steps}", "checkpoint.every=15", "log.every=1", "recovery.check_every=100"]
    Job(scratch / "calm", *keys).finish()
    job = Job(scratch / "storm", "--max-restarts=6", *keys)
    for number in range(count):
        kind = rng.choice(["kill", "kill", "kill", "freeze", "corruption", "corruption", "sigterm"])
        moment = rng.choice(["between saves", "in a save"])
        due = 20 * (number + 1) + rng.randrange(10)
        job.await_(lambda due=due, n=number: job.events()["start"] > n and job.step() >= due)
        job.await_(lambda moment=moment: job.saving() == (moment == "in a save"), pause=0.002)
        victim = rng.choice(workers := job.workers())
        victim.send_signal({"freeze": signal.SIGSTOP, "sigterm": signal.SIGTERM}.get(kind, signal.SIGKILL))
        job.await_(lambda workers=workers: not any(worker.is_running() for worker in workers))
        if kind == "corruption":
            damage(job.run / f"checkpoints/{job.folder.checkpoint_steps()[-1]}", rng)
        dealt[f"{kind} {moment}"] += 1
    job.finish()
    same = stored_bytes(scratch / f"calm/checkpoints/{steps}") == stored_bytes(
        job.run / f"checkpoints/{steps}"
    )
    events = job.events()
    print(f"{dict(sorted(dealt.items()))}; {events['damaged_checkpoint']} checkpoints set aside")
    yield f"after {events['restart']} restarts, the state is bitwise the undisturbed one: {same}", same


def flips(scratch: Path, rng: random.Random, count: int = 200) -> Iterator[tuple[str, bool]]:
    train(load_config("quickstart", [*SMALL, "run.steps=3", f"run.dir={scratch}/run"]))
    saved, outcomes = find_info(f"{scratch}/run"), Counter()
    step = TrainStep(ShardedModel.on(saved.config, jax.devices()))
    like, checksummer = stored_shapes(step.placements), Checksummer(step.model.layout)
    shutil.copytree(saved.path, scratch / "sound")

    def load() -> object:
        found = load_info(saved.folder, saved.step)
        return found.config, [
            np.asarray(array).tobytes()
            for array in jax.tree.leaves(read_checked(found.path, found.checksums, like, checksummer))
        ]

    expected = load()
    for _ in range(count):
        shutil.copytree(scratch / "sound", saved.path, dirs_exist_ok=True)
        damage(Path(saved.path), rng)
        try:
            outcomes["harmless" if load() == expected else "missed"] += 1
        except Damaged:
            outcomes["caught"] += 1
    yield f"of {count} flipped bits and truncations: {dict(outcomes)}", not outcomes["missed"]


def kills(scratch: Path, rng: random.Random, count: int = 4) -> Iterator[tuple[str, bool]]:
    tiers = f"checkpoint={{every: 60s, local_dir: {scratch}/fast, local_every: 2s}}"
    job = Job(scratch / "run", *SHAPE_S, "run.steps=1000000", "log.every=1", tiers)
    job.await_(lambda: job.step() >= 5)
    first = job.step()
    time.sleep(60)
    calm, first, began, pauses = (job.step() - first) / 60, job.step(), time.monotonic(), []
    for number in range(1, count + 1):
        rng.choice(job.workers()).kill()
        killed = time.monotonic()
        job.await_(lambda n=number: job.events()["restore"] == n, pause=0.1)
        restored = [event["step"] for event in job.folder.events() if event["event"] == "restore"][-1]
        job.await_(lambda restored=restored: job.step() > restored, pause=0.1)
        pauses.append(round(time.monotonic() - killed, 1))
        time.sleep(began + 60 * number - time.monotonic())
    share = (job.step() - first) / (60 * count) / calm
    job.launcher.terminate()
    job.launcher.wait()
    print(read_goodput(job.folder))
    yield f"killed every 60 s, it keeps {share:.1%} of its {calm:.2f} steps a second", share >= 0.8
    yield f"seconds from each kill to the end of the next step: {pauses}", max(pauses) <= 10


def guards(scratch: Path, _: random.Random, steps: int = 100) -> Iterator[tuple[str, bool]]:
    """Two runs on a shared machine differ by far more than 2%, so one run is timed part by part."""
    in_steps, in_threads, run_loop = [], [], Trainer.train

    def timed_loop(trainer: Trainer) -> object:
        train_step = trainer.compiled

        def step(*arguments: object) -> object:
            began, result = time.monotonic(), jax.block_until_ready(train_step(*arguments))
            in_steps.append((began, time.monotonic()))
            return result

        trainer.compiled = step
        return run_loop(trainer)

    def timed_thread(owner: type, name: str) -> contextlib.AbstractContextManager:
        body = getattr(owner, name)
        return patch.object(owner, name, lambda self: body(self) or in_threads.append(time.thread_time()))

    keys = [*SHAPE_S, f"run.steps={steps}", f"recovery.check_every={steps}", f"run.dir={scratch}/run"]
    with (
        patch.object(Trainer, "train", timed_loop),
        timed_thread(Watchdog, "_watch"),
        timed_thread(Watchdog, "_report"),
        timed_thread(RunLock, "_renew"),
    ):
        train(load_config("quickstart", keys))
    folder, plain = RunFolder(scratch / "run"), np.array(in_steps[: steps - 1])
    useful, interval = np.diff(plain).sum(), load_config("quickstart").recovery.check_every
    costs = {
        "between steps": np.ptp(plain) / useful - 1,
        "processor time of the guards' threads": sum(in_threads) / useful,
        f"a check every {interval} steps": read_goodput(folder)["seconds"]["checks"]
        / useful
        * steps
        / interval,
    }
    parts = ", ".join(f"{name} {cost:.2%}" for name, cost in costs.items())
    yield f"all guards cost {sum(costs.values()):.2%}: {parts}", sum(costs.values()) <= 0.02

    copies = []
    for more in range(1, 6):
        state, _ = train(load_config("quickstart", [*keys, f"run.steps={steps + more}"]))
        began, _ = time.monotonic(), to_host(state)
        copies.append(time.monotonic() - began)
    saves = [(each["seconds"], each["blocked"]) for each in folder.events() if each["event"] == "save"]
    (whole, blocked), copy = np.median(saves, axis=0), np.median(copies)
    yield (
        f"a save of {whole:.3f} s blocks for {blocked:.3f} s; a bare copy takes {copy:.3f} s",
        blocked <= 2 * copy,
    )


def healthy(scratch: Path, _: random.Random) -> Iterator[tuple[str, bool]]:
    job = Job(scratch / "run", *SMALL, "data.seq_len=128", "data.batch_size=16", "run.steps=2000")
    job.finish()
    alarms = [event for event in job.folder.events() if event["event"] not in ORDINARY]
    yield f"alarms in 2,000 steps on Python's standard library: {json.dumps(alarms)}", not alarms


TRIALS = {trial.__name__: trial for trial in (faults, flips, kills, guards, healthy)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trials", nargs="*", metavar="TRIAL", default=list(TRIALS))
    parser.add_argument("--seed", type=int, default=0)
    args, missed = parser.parse_args(), False
    try:
        for name in args.trials:
            with tempfile.TemporaryDirectory() as scratch:
                for figure, met in TRIALS[name](Path(scratch), random.Random(args.seed)):
                    print(f"{'ok' if met else 'MISSED':6} {name}: {figure}", flush=True)
                    missed |= not met
    finally:
        for launcher in psutil.Process().children():
            launcher.kill()
    sys.exit(missed)


if __name__ == "__main__":
    main()
