"""What the hosts' agreements ask of the coordinator, by the number of hosts and the length of the run.

    python benchmarks/coordination.py [HOSTS ...]

Each host is a thread with a real client of JAX's coordination service, on loopback. All share this machine's cores, so
the seconds are an upper bound; the counts are those of a real job.
"""

import contextlib
import itertools
import resource
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any
from unittest import mock

from jax._src.lib import _jax

from meshrun.common.tables import Table
from meshrun.journal.goodput import GoodputTracker
from meshrun.journal.writer import NoJournal
from meshrun.launch.processes import free_port
from meshrun.runtime import devices, hosts
from meshrun.trainer.recovery.peers import Peers, Position

CHIP = devices.Device(0, "gpu:0 of process 0", "host", "H100", 600.0, 3000.0, None, None, True, True)


class Counted:
    """A client that counts its requests, and the bytes of their arguments and answers."""

    def __init__(self, client: Any) -> None:
        self.client, self.counts = client, Counter[str]()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def request(*arguments: Any, **options: Any) -> Any:
            answer = getattr(self.client, name)(*arguments, **options)
            self.counts.update(requests=1, bytes=len(repr((arguments, answer))))
            return answer

        return request


class Job:
    def __init__(self, clients: list[Counted], pool: ThreadPoolExecutor, mine: threading.local) -> None:
        self._clients, self._pool, self._mine = clients, pool, mine

    def run(self, work: Callable[[], Any]) -> list[Any]:
        """On every host at once."""

        def on_host(number: int) -> Any:
            self._mine.number = number
            return work()

        return list(self._pool.map(on_host, range(len(self._clients))))

    def cost(self, work: Callable[[], Any]) -> Counter[str]:
        for client in self._clients:
            client.counts.clear()
        self.run(work)
        return sum((client.counts for client in self._clients), Counter())

    def keys(self) -> int:
        return len(self._clients[0].client.key_value_dir_get("meshrun/"))


@contextlib.contextmanager
def simulated_job(size: int) -> Iterator[Job]:
    address, mine = f"127.0.0.1:{free_port()}", threading.local()
    service = _jax.get_distributed_runtime_service(address, size, heartbeat_timeout=600)
    clients = [
        Counted(_jax.get_distributed_runtime_client(address, n, init_timeout=600, heartbeat_timeout=600))
        for n in range(size)
    ]
    turns = defaultdict(itertools.count)

    class Agreements:
        def __getitem__(self, channel: str) -> Iterator[int]:
            return turns[mine.number, channel]

    ours = {"coordination_client": lambda: clients[mine.number], "process_id": lambda: mine.number}
    with ThreadPoolExecutor(size) as pool, mock.patch.multiple(hosts, _agreements=Agreements(), **ours):
        list(pool.map(lambda each: each.client.connect(), clients))
        try:
            yield Job(clients, pool, mine)
        finally:  # A client that outlives its service aborts the process.
            list(pool.map(lambda each: each.client.shutdown(), clients))
            service.shutdown()


def log_line() -> None:
    hosts.from_leader([False])
    hosts.from_leader([500])


def save() -> None:
    hosts.from_leader("/runs/first")
    hosts.barrier("copied")
    hosts.first(None)
    hosts.from_leader(None)
    hosts.barrier("settled")


def chip_check() -> None:
    hosts.first(False)
    hosts.from_leader(len(hosts.to_leader([asdict(CHIP)] * 8)))


def _peers() -> tuple[Peers, Position]:
    position = Position(f"host {hosts.number()}", 7, "data" if hosts.number() == 1 else "steps", 0.0, 1.0)
    return Peers(NoJournal(), GoodputTracker(time.time()), window=10), position


def heartbeat() -> None:
    peers, position = _peers()
    peers.exchange(position)


def alarm(grace: float = 3) -> str:
    peers, position = _peers()
    return peers.at_alarm(position, "hangs", grace).host


def main(sizes: list[int]) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    rows = []
    for size in sizes:
        with simulated_job(size) as job:
            for work in (log_line, save, chip_check, heartbeat, alarm):
                began = time.perf_counter()
                cost = job.cost(work)
                seconds = time.perf_counter() - began
                rows.append([work.__name__, size, cost["requests"] / size, cost["bytes"] / size, seconds])
            kept = []
            for _ in range(3):
                job.run(lambda: [save() for _ in range(16)])
                kept.append(job.keys())
            print(f"{size} hosts: the coordinator holds {kept} keys after 16, 32 and 48 more saves.")
    print(Table(["agreement", "hosts", "requests a host", "bytes a host", "seconds"], sorted(rows)))


if __name__ == "__main__":
    main([int(each) for each in sys.argv[1:]] or [10, 100, 1000])
