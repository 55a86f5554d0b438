import json

import pytest

from meshrun.cli.main import run


@pytest.fixture
def plan(capsys):
    def answer(*words):
        status = run(["plan", *map(str, words), "--json"])
        said = capsys.readouterr()
        assert status == 0, said.err
        return json.loads(said.out)

    return answer


@pytest.fixture
def refusal(capsys):
    def answer(*words):
        assert run(["plan", *map(str, words)]) == 2
        said = capsys.readouterr()
        assert (said.out, said.err.count("\n")) == ("", 1), said
        return said.err

    return answer
