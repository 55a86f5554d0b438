"""What a corpus of many files costs: to extend, to open, and to read from a slow bucket.

    unshare -rn python benchmarks/corpus_at_scale.py [one-more] [start] [bucket] [--tokenizer FOLDER]

The bucket is a server on loopback. Cloud clients look for credentials by themselves, hence the network namespace.
"""

import argparse
import asyncio
import fcntl
import json
import multiprocessing
import os
import re
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from meshrun.configs import load_config
from meshrun.corpus import open_corpus, prepare
from meshrun.corpus.listing import standard_library

ROWS, LENGTH, LATENCY = 256, 2048, 0.05


def write_corpus(folder: Path, files: range, characters: int) -> None:
    """Documents of 2,000 characters from Python's standard library."""
    text = "".join(Path(file.path).read_text(errors="replace") for file in standard_library())
    folder.mkdir(exist_ok=True)
    for number in files:
        starts = (
            at % (len(text) - 2000) for at in range(number * characters, (number + 1) * characters, 2000)
        )
        lines = (
            json.dumps({"text": f"{number} {text[at : at + min(characters, 2000)]}"}) + "\n" for at in starts
        )
        (folder / f"{number:06}.jsonl").write_text("".join(lines))


def cache_of(text: Path, bucket: Path) -> str:
    prepare(load_config("quickstart", [f"data={{train: {text}, cache: {text}-cache}}"]))
    (folder,) = Path(f"{text}-cache").iterdir()
    return f"gs://bucket/{folder.relative_to(bucket)}"


def serve(listener: socket.socket, root: Path, latency: float, requests: Any) -> None:
    """Only downloads, and as cheaply as can be, since it shares the cores with its client."""

    class Connection(asyncio.Protocol):
        def connection_made(self, transport: Any) -> None:
            self.transport = transport

        def data_received(self, data: bytes) -> None:
            name, wanted = re.search(rb"/o/([^?]+)", data), re.search(rb"(?i)range: bytes=(\d+)-(\d+)", data)
            status, headers, body = "404 Not Found", "", b""
            if name and os.path.isfile(path := f"{root}/{unquote(name[1])}"):
                size = os.path.getsize(path)
                first, last = map(int, wanted.groups()) if wanted else (0, size - 1)
                with open(path, "rb", buffering=0) as file:
                    body = os.pread(file.fileno(), last + 1 - first, first)
                status = "206 Partial Content" if wanted else "200 OK"
                headers = (
                    "x-goog-generation: 1\r\n"
                    + f"Content-Range: bytes {first}-{last}/{size}\r\n" * bool(wanted)
                )
            requests.value += bool(name)
            reply = f"HTTP/1.1 {status}\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body
            asyncio.get_running_loop().call_later(latency, self.transport.write, reply)

    async def main() -> None:
        await (
            await asyncio.get_running_loop().create_server(Connection, sock=listener, backlog=4096)
        ).serve_forever()

    asyncio.run(main())


@contextmanager
def bucket_at(root: Path) -> Iterator[Any]:
    if socket.if_nameindex() != [(1, "lo")]:
        sys.exit("Run this under `unshare -rn`.")
    with socket.socket() as handle:  # `ip link set lo up`
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))
    listener, context = (
        socket.create_server(("127.0.0.1", 0), backlog=4096),
        multiprocessing.get_context("spawn"),
    )
    address, requests = f"127.0.0.1:{listener.getsockname()[1]}", context.RawValue("q")
    os.environ.update(TENSORSTORE_GCS_HTTP_URL=f"http://{address}", GCE_METADATA_ROOT=address)
    server = context.Process(target=serve, args=(listener, root, LATENCY, requests), daemon=True)
    server.start()
    yield requests
    server.kill()


def one_more(scratch: Path, _: Any, tokenizer: str) -> tuple[str, bool]:
    def seconds() -> float:
        began, keys = (
            time.perf_counter(),
            f"data={{train: {scratch}/text, cache: {scratch}/cache, tokenizer: {tokenizer}}}",
        )
        subprocess.run(
            [sys.executable, "-m", "meshrun.cli", "data", "prepare", keys], check=True, capture_output=True
        )
        return time.perf_counter() - began

    write_corpus(scratch / "text", range(1000), 1_000_000)
    first = seconds()
    write_corpus(scratch / "text", range(1000, 1001), 1_000_000)
    second, idle = seconds(), seconds()
    return (
        f"1,000 x 1 MB take {first:.1f} s, one more {second:.2f} s ({second / first:.1%}), none {idle:.2f} s",
        second <= 0.05 * first,
    )


def start(scratch: Path, requests: Any, _: str) -> tuple[str, bool]:
    counts = []
    for files in (100, 100_000):
        write_corpus(text := scratch / f"text{files}", range(files), 200)
        config, before = (
            load_config("quickstart", [f"data={{train: {cache_of(text, scratch)}}}"]),
            requests.value,
        )
        open_corpus(config)
        counts.append(requests.value - before)
    return f"{counts[0]} request(s) with 100 source files, {counts[1]} with 100,000", counts[0] == counts[
        1
    ] > 0


def bucket(scratch: Path, requests: Any, _: str, batches: int = 300) -> tuple[str, bool]:
    import jax

    from meshrun.trainer.data.loader import TrainBatches, prefetch
    from meshrun.trainer.tasks import make_task

    write_corpus(text := scratch / "large", range(200), 1_000_000)
    keys = f"data={{train: {cache_of(text, scratch)}, seq_len: {LENGTH}, batch_size: {ROWS}}}"
    read = TrainBatches(make_task(config := load_config("quickstart", [keys])), open_corpus(config)).read
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding),
        jax.device_put(read(0, range(ROWS))),
    )
    before, times = (
        requests.value,
        [time.perf_counter() for _ in prefetch(read, range(batches), like, config.data)],
    )
    rate, each = (batches - 21) / (times[-1] - times[20]), (requests.value - before) / batches
    return (
        f"{rate:.1f} batches of {ROWS} x {LENGTH} a second at {LATENCY * 1000:.0f} ms, {each:.0f} requests each",
        rate >= 10,
    )


def main() -> None:
    trials = {"one-more": one_more, "start": start, "bucket": bucket}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trials", nargs="*", metavar="TRIAL", default=list(trials))
    parser.add_argument(
        "--tokenizer", default="bytes", help="for one-more; a folder, as the Hub is out of reach"
    )
    args, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as scratch, bucket_at(Path(scratch)) as requests:
        for name in args.trials:
            figure, met = trials[name](Path(scratch), requests, args.tokenizer)
            print(f"{'ok' if met else 'MISSED':6} {name}: {figure}", flush=True)
            missed |= not met
    sys.exit(missed)


if __name__ == "__main__":
    main()
