import pytest

from meshrun.configs import RunConfig
from meshrun.configs.data import DataConfig
from meshrun.corpus import build, files, open_corpus
from meshrun.corpus.formats import text


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Makes a `data` section, with the working directory and the cache in the test's own folder."""
    monkeypatch.chdir(tmp_path)
    return lambda **keys: DataConfig(**{"seq_len": 1, "cache": str(tmp_path / "cache")} | keys)


@pytest.fixture
def stream(data):
    """All the ids of one training source."""

    def read(train, **keys):
        (tokens,) = open_corpus(RunConfig(data=data(train=train, **keys))).train.values()
        return tokens.read(0, len(tokens)).tolist()

    return read


@pytest.fixture
def notes(data):
    """All that opening a source says."""
    return lambda train, **keys: "\n".join(open_corpus(RunConfig(data=data(train=train, **keys))).notes)


@pytest.fixture
def small_pieces(monkeypatch):
    """A few kilobytes then cross all the boundaries that gigabytes do."""
    monkeypatch.setattr(files, "PIECE_BYTES", 512)
    monkeypatch.setattr(text, "PASSAGE_BYTES", 32)
    monkeypatch.setattr(build, "BATCH_CHARACTERS", 300)
