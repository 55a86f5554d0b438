from types import SimpleNamespace

import jax
import pytest

from meshrun.common.paths import as_path, user_cache
from meshrun.launch.receipts import COMPILED
from meshrun.runtime.compile_cache import use_compile_cache


@pytest.fixture
def settings(monkeypatch):
    """What would be set in JAX, for a launched job."""
    changed = {}
    monkeypatch.setenv(COMPILED, "unguessed")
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
    assert settings["jax_compilation_cache_dir"] == f"{folder}/compiled/unguessed"
    assert settings.get("jax_persistent_cache_enable_xla_caches") == xla_caches


def test_a_lone_process_loads_nothing_from_the_run_folder(settings, monkeypatch):
    monkeypatch.delenv(COMPILED)
    use_compile_cache(SimpleNamespace(path=as_path("run")))
    assert settings["jax_compilation_cache_dir"] == str(user_cache() / "compiled")


def test_hosts_without_a_launcher_return_to_a_folder_that_only_their_user_could_name(
    settings, monkeypatch, tmp_path
):
    def folder_of(user):
        settings.clear()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / user))
        use_compile_cache(SimpleNamespace(path=as_path("/shared/run")))
        return as_path(settings["jax_compilation_cache_dir"])

    monkeypatch.delenv(COMPILED)
    leader = SimpleNamespace(several=lambda: True, is_leader=lambda: True, from_leader=lambda value: value)
    monkeypatch.setattr("meshrun.runtime.compile_cache.hosts", leader)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert folder_of("me") == folder_of("me") != folder_of("you")
    assert folder_of("me").parent == as_path("/shared/run/compiled")
