import pickle
import subprocess

import pytest

from tests.support import ROOT, TORCH_PYTHON


@pytest.fixture(scope="session")
def in_transformers(tmp_path_factory):
    def ask(questions):
        (file := tmp_path_factory.mktemp("torch") / "exchange").write_bytes(pickle.dumps(questions))
        subprocess.run([TORCH_PYTHON, ROOT / "tests/hub/in_transformers.py", file], check=True)
        return pickle.loads(file.read_bytes())

    return ask
