import contextlib
import gc
import os
import sys

import pytest

# Before JAX or a cloud client is imported, here and in every process that a test starts.
os.environ.update(
    JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true"
)
# Compiling is nearly all that a tiny model costs, and this more than halves it. The tests against
# Transformers turn it back on.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
# Workers, their children and later runs share what has been compiled.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(sys.prefix, "compiled-for-tests"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
gc.set_threshold(100_000)  # Tracing makes many objects, and little garbage.


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def _empty_folder_for_the_module(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("cwd")):
        yield


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path_factory, monkeypatch):
    """Presets name `runs/...`, where the checkout, or an earlier test, may have left a run."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


def pytest_configure():
    from meshrun.runtime.environment import configure_jax

    configure_jax()
    import jax

    jax.config.update("jax_num_cpu_devices", 8)
