import os
import pickle
import subprocess

import pytest

from tests.support import ROOT, TORCH_PYTHON


@pytest.fixture(scope="session")
def in_transformers(tmp_path_factory):
    def ask(questions, script="in_transformers.py", older=False):
        (file := tmp_path_factory.mktemp("torch") / "exchange").write_bytes(pickle.dumps(questions))
        path = {"PYTHONPATH": str(TORCH_PYTHON.parent.parent / "transformers4")} if older else {}
        subprocess.run([TORCH_PYTHON, ROOT / "tests/hub" / script, file], check=True, env=os.environ | path)
        return pickle.loads(file.read_bytes())

    return ask
