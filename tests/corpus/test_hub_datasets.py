"""Data on `hf://`, from a mock Hub on loopback, and the paths that are refused before any request."""

import hashlib
import io
import json
import random
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from meshrun.cli.main import run
from meshrun.common.errors import InputError
from meshrun.common.paths import as_path
from meshrun.configs import load_config
from meshrun.configs.data import Source
from meshrun.corpus import open_corpus, remote
from meshrun.corpus.remote import match_remote, open_file, pinned, unpinned
from meshrun.trainer import train
from meshrun.trainer.plan import plan_run
from tests.support import scalar

OLD, NEW = "a" * 40, "b" * 40
SET = "hf://datasets/lab/text"
FILES = {
    ".gitattributes": b"*.parquet filter=lfs",
    "data/one.txt": b"the first text " * 9,
    "data/two.txt": b"the second text " * 9,
    "data/t[w]o.txt": b"brackets",
    "data/deep/er/three.txt": b"the third",
}


class Hub(BaseHTTPRequestHandler):
    """Has `lab/text` and `lab/gated`. As on the real one, anyone may list a gated set, and files are redirected."""

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append(url.path)
        if blob := re.fullmatch(r"/cdn/(\w+)/(.*)", url.path):
            return self.send_range(self.server.commits[blob[1]][unquote(blob[2])])
        route = r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        repo, action, revision, path = re.fullmatch(route, url.path).groups("")
        if repo not in ("lab/text", "lab/gated"):
            return self.refuse(404, "RepoNotFound")
        commit = self.server.revisions.get(unquote(revision or "main"), revision)
        if (files := self.server.commits.get(commit)) is None:
            return self.refuse(404, "RevisionNotFound")
        if action == "tree":
            return self.send_tree(files, unquote(path), "recursive=true" in url.query.lower())
        if action != "resolve":
            return self.send(200, json.dumps({"id": repo, "sha": commit}).encode())
        if repo == "lab/gated" and self.headers["Authorization"] != "Bearer accepted":
            return self.refuse(403, "GatedRepo")
        self.send(302, b"", Location=f"/cdn/{commit}/{path}")

    def send_tree(self, files, folder, recursive):
        entries = {}
        for name, content in files.items():
            parts = name.split("/")
            for depth in range(1, len(parts)):
                entries["/".join(parts[:depth])] = {"type": "directory", "oid": "0" * 40, "size": 0}
            oid = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
            entries[name] = {"type": "file", "oid": oid, "size": len(content)}
        inside = re.escape(folder and f"{folder}/") + (".+" if recursive else "[^/]+")
        found = [entry | {"path": name} for name, entry in entries.items() if re.fullmatch(inside, name)]
        return self.send(200, json.dumps(found).encode()) if found else self.refuse(404, "EntryNotFound")

    def send_range(self, content):
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        self.server.sent.append(len(part := content[first : last + 1]))
        self.send(206, part)

    def refuse(self, status, code):
        self.send(status, b"{}", **{"X-Error-Code": code})

    def send(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = {OLD: dict(FILES), NEW: FILES | {"data/two.txt": b"another text " * 9}}
        server.revisions = {"main": OLD, "refs/convert/parquet": NEW, "try/this": NEW}
        server.requests, server.sent = [], []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # The library has read HF_ENDPOINT when it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("HF_TOKEN", "a-stranger")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
    remote._hub.cache_clear()


def read(path):
    with open_file(path) as file:
        return file.read()


@pytest.mark.parametrize(
    ("pattern", "names", "listings"),
    [
        ("", [*FILES], 1),
        ("/data/", [*FILES][1:], 1),
        ("/data/*.txt", [*FILES][1:4], 1),
        ("/data/t**.txt", [*FILES][2:4], 1),
        ("/**/t[hx]*", ["data/deep/er/three.txt"], 1),
        ("/data/d*", ["data/deep/er/three.txt"], 2),
        ("/data/one.txt", ["data/one.txt"], 2),
        ("/data/t[w]o.txt", ["data/t[w]o.txt"], 1),
        ("/data/t[vw]o.txt", ["data/two.txt"], 1),
        ("/absent/*.txt", [], 2),
        ("/data/on", [], 2),
    ],
)
def test_a_pattern_matches_in_few_listings(hub, pattern, names, listings):
    found = match_remote(SET + pattern)
    assert [(path, size) for path, size, _ in found] == sorted((f"{SET}/{n}", len(FILES[n])) for n in names)
    assert sum("/tree/" in request for request in hub.requests) <= listings
    assert [read(path) for path, _, _ in found] == [FILES[name] for name in sorted(names)]


def test_a_pinned_path_keeps_its_text_and_an_unchanged_file_its_hash(hub):
    path = f"{SET}/data/two.txt"
    assert pinned(path) == f"{SET}@{OLD}/data/two.txt"
    before, then = match_remote(f"{SET}/data/???.txt"), pinned(path)
    hub.revisions["main"] = NEW
    assert (read(then), read(path)) == (FILES["data/two.txt"], b"another text " * 9)
    after = match_remote(f"{SET}/data/???.txt")
    assert (before[0] == after[0], before[1][2] == after[1][2]) == (True, False)
    assert match_remote(then) == [(then, *before[1][1:])]

    for revision in ("main", "refs/convert/parquet", "try%2Fthis"):
        spelt = f"{SET}@{revision}/**/*.txt"
        assert (pinned(spelt), unpinned(spelt)) == (f"{SET}@{NEW}/**/*.txt", f"{SET}/**/*.txt")
        assert Source(path=spelt).anchored().path == spelt
        assert match_remote(spelt)[0][0] == f"{SET}@{revision}/data/deep/er/three.txt"
    hub.requests.clear()
    assert [pinned(then), pinned("gs://a@b/c"), unpinned("/a@b/c")] == [then, "gs://a@b/c", "/a@b/c"]
    assert not hub.requests


def test_a_column_costs_little_and_a_long_read_few_requests(hub):
    rng, stored = random.Random(0), io.BytesIO()
    table = pa.table({"text": ["a", "b"], "picture": [rng.randbytes(10 << 20) for _ in "ab"]})
    pq.write_table(table, stored, compression="none", write_statistics=False)
    hub.commits[OLD]["big.parquet"] = stored.getvalue()
    with open_file(f"{SET}/big.parquet") as file:
        assert pq.ParquetFile(file).read(["text"]) == table.select(["text"])
    assert sum(hub.sent) < 2 << 20
    hub.sent.clear()
    with open_file(f"{SET}/big.parquet") as file:
        assert b"".join(file) == stored.getvalue()
    assert len(hub.sent) == 3


@pytest.mark.parametrize("revision", ["", "@main"])
def test_a_run_stays_at_its_commit_and_a_new_one_tokenises_only_what_changed(revision, hub, tmp_path):
    keys = (
        f"data={{train: '{SET}{revision}/data/???.txt', seq_len: 16, cache: {tmp_path}/cache}}",
        "run.dir=run",
    )
    train(scalar(*keys, "run.steps=2"))
    hub.revisions["main"] = NEW
    for config in (scalar(*keys), load_config("run/config.yaml", "run.steps=3")):
        assert [source.path for source in plan_run(config).config.data.train] == [f"{SET}@{OLD}/data/???.txt"]
    hub.requests.clear()
    (tokens,) = plan_run(scalar(*keys, "run.dir=new")).corpus.train.values()
    assert b"another text" in bytes(tokens.read(0, 999).tolist())
    assert {request for request in hub.requests if "/cdn/" in request} == {f"/cdn/{NEW}/data/two.txt"}


def test_its_tokens_are_those_of_a_local_copy(tmp_path):
    (tmp_path / "one.txt").write_bytes(FILES["data/one.txt"])

    def digest(path):
        config = load_config("quickstart", [f"data.train={path}", "data.seq_len=4", "data.eval=null"])
        return [tokens.digest for tokens in open_corpus(config).train.values()]

    assert digest(f"{SET}/data/o*.txt") == digest(tmp_path / "one.txt")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("hf://datasets/lab/misspelt/*.txt", "no such data set"),
        (f"hf://datasets/lab/misspelt@{OLD}/*.txt", "no such data set"),
        (f"{SET}@v9/data", "no such revision"),
        (f"{SET}@{'c' * 40}/data/*", "no such revision"),
        ("hf://datasets/lab/gated/data", "is gated. Accept its terms"),
    ],
)
def test_the_hubs_refusals_are_explained(path, message):
    with pytest.raises(InputError, match=message):
        read(match_remote(path)[0][0])


def test_a_token_opens_a_gated_set_and_a_missing_file_or_hub_is_named(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "accepted")
    assert read("hf://datasets/lab/gated/data/one.txt") == FILES["data/one.txt"]
    with pytest.raises(FileNotFoundError, match=r"has no file .*absent"):
        read(f"{SET}/data/absent")
    hub.shutdown()
    hub.server_close()
    with pytest.raises(OSError, match="the Hub cannot be reached"):
        match_remote(SET)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        pinned(SET)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"train run.dir={SET}/run", "serves only for data.train and data.eval"),
        (f"data prepare data.cache={SET}/cache", "read-only. Set data.cache"),
        ("config model.init_from=hf://lab/model", "Name a model or a tokenizer as OWNER/NAME"),
        ("data prepare data.train=hf://datasets/text", "as hf://datasets/OWNER/NAME"),
        ("status s3:///run", "names no bucket"),
        ("status /s3/bucket/run", "would be taken for a path on s3://"),
        ("report az://bucket/a", "local paths, gs://, s3:// and hf:// only"),
    ],
)
def test_a_place_that_cannot_serve_is_refused(hub, capsys, words, message):
    assert run(words.split()) == 2
    assert re.fullmatch(f"meshrun: .*{re.escape(message)}.*\n", capsys.readouterr().err)
    assert not hub.requests


def test_without_its_extra_s3_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules, "meshrun.common.s3", raising=False)
    monkeypatch.delattr("meshrun.common.s3", raising=False)
    with pytest.raises(InputError, match=r"pip install 'meshrun\[s3\]'"):
        as_path("s3://bucket/a").exists()
