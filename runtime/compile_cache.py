"""Keeps compiled programs, so that a restart does not pay for them again."""

import contextlib
import hashlib
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from ..common.paths import is_remote, user_cache
from ..common.process import on_return
from ..common.storage import make_folder, write_atomically
from ..journal import RunFolder
from ..launch.receipts import COMPILED, compiled_name
from . import hardware, hosts
from .environment import set_option


def use_compile_cache(folder: RunFolder) -> None:
    """The hosts of a launched job may be replaced, so theirs is in the run folder.

    Loading a program runs it, and anyone may have filled `compiled/`. A job uses only a new folder within it.
    """
    name = os.environ.get(COMPILED)
    if _several_cpu_hosts():  # See `_compile_once`.
        _use_folder(None)
    else:
        if hosts.several() and not name:
            name = hosts.from_leader(compiled_name(str(folder.path)) if hosts.is_leader() else None)
        if not jax.config.jax_compilation_cache_dir:
            _use_folder(str(folder.path / "compiled" / name if name else user_cache() / "compiled"))
    if is_remote(jax.config.jax_compilation_cache_dir or ""):
        # JAX would hand XLA a folder within it for its autotuning, and XLA's GPU plugin knows only local files.
        set_option("jax_persistent_cache_enable_xla_caches", "none")


def use_user_compile_cache() -> None:
    """For what has no run folder."""
    if not (hosts.several() or jax.config.jax_compilation_cache_dir):
        _use_folder(str(user_cache() / "compiled"))


@contextlib.contextmanager
def compiling_in_background() -> Iterator[Callable[..., Future[jax.stages.Compiled]]]:
    """Gives `compile(jitted, *arguments)`. The programs compile in that order, and nothing waits for them."""
    thread = ThreadPoolExecutor(1)
    yield lambda jitted, *args: thread.submit(lambda: _compile_once(jitted.lower(*args)))
    thread.shutdown(wait=False)


def _compile_once(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """JAX's cache serves only the first of several CPU processes, and a job that mixes old and new programs
    can deadlock. There, each process keeps its own, and all load theirs or none does. Needs a thread of its own.
    """
    if not _several_cpu_hosts() or not jax.config.jax_enable_compilation_cache:
        return lowered.compile()
    hosts.open_channel("compile")
    about = lowered.as_text(), jax.__version__, os.environ.get("XLA_FLAGS"), hardware.cpu_features()
    key = hashlib.sha256(repr((about, jax.devices(), jax.local_devices())).encode()).hexdigest()
    path, kept, origin = user_cache() / "compiled" / f"{key}.cpu", None, b""
    with contextlib.suppress(Exception):  # Absent or damaged.
        content = zlib.decompress(path.read_bytes())
        kept = deserialize_and_load(content[16:], lowered.in_tree, jax.tree.structure(lowered.out_info))
        origin = content[:16]
    if hosts.from_leader(len(set(hosts.to_leader(origin.hex()))) == 1) and kept:
        return kept
    compiled, origin = lowered.compile(), bytes.fromhex(hosts.from_leader(os.urandom(16).hex()))
    with contextlib.suppress(OSError):
        make_folder(path.parent)
        write_atomically(path, [zlib.compress(origin + serialize(compiled)[0], 1)])
    return compiled


def _use_folder(path: str | None) -> None:
    set_option("jax_compilation_cache_dir", path)
    reset_cache()  # JAX opens its cache once, and then keeps it whatever the option says.
    on_return(reset_cache)


def _several_cpu_hosts() -> bool:
    return hosts.several() and jax.default_backend() == "cpu"
