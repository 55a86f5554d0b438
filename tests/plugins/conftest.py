import pytest

from tests.support import ROOT


@pytest.fixture(autouse=True)
def _users_modules(monkeypatch):
    for folder in ("tests/plugins", "examples"):
        monkeypatch.syspath_prepend(ROOT / folder)
    import mine  # noqa: F401  Or each config would ask a child process about its classes.
    import relu_llama  # noqa: F401
