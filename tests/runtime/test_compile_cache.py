from types import SimpleNamespace

import jax
import pytest

from meshrun.common.paths import as_path
from meshrun.runtime.compile_cache import use_compile_cache


@pytest.fixture
def settings(monkeypatch):
    """What would be set in JAX, for a launched job."""
    changed = {}
    monkeypatch.setattr("meshrun.runtime.hosts.launched", lambda: True)
    monkeypatch.setattr(jax.config, "update", changed.__setitem__)
    monkeypatch.setattr(
        type(jax.config),
        "jax_compilation_cache_dir",
        property(lambda _: changed.get("jax_compilation_cache_dir")),
    )
    return changed


@pytest.mark.parametrize(("folder", "xla_caches"), [("gs://bucket/run", "none"), ("/shared/run", None)])
def test_xla_is_never_handed_a_folder_in_a_bucket(settings, folder, xla_caches):
    use_compile_cache(SimpleNamespace(path=as_path(folder)))  # A RunFolder would look into the bucket.
    assert settings["jax_compilation_cache_dir"] == f"{folder}/compiled"
    assert settings.get("jax_persistent_cache_enable_xla_caches") == xla_caches
