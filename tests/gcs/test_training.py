import json
import shlex
import subprocess
import sys

import pytest

from meshrun.common.paths import Path
from meshrun.common.storage import children
from meshrun.journal import RunFolder

pytestmark = pytest.mark.integration

CONFIG = """
model: {family: llama, layers: 1, d_model: 16, heads: 2, kv_heads: 2, head_dim: 8, mlp_dim: 32}
data: {tokenizer: chars, seq_len: 16, batch_size: 4, eval: 0.1}
optimizer: {lr: 1e-2, warmup_steps: 1, decay_steps: 6}
checkpoint: {every: 1, keep: 2}
log: {every: 1}
"""


def meshrun(*arguments):
    command = [sys.executable, "-m", "meshrun.cli", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, f"{shlex.join(command)}\n{result.stderr}"
    return result.stdout


def test_a_run_with_everything_in_a_bucket_equals_a_local_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XLA_FLAGS", "")  # One device, whatever the other tests simulate.
    (tmp_path / "tiny.yaml").write_text(CONFIG)
    local, bucket = Path(tmp_path), Path("gs://bucket")
    for root in (local, bucket):
        for part in (1, 2):
            documents = [{"text": f"{n} times {part} is {n * part}."} for n in range(40)]
            (root / f"part{part}.jsonl").write_text("\n".join(map(json.dumps, documents)))

    def train(root, steps):
        places = f"data.train={root}/part*.jsonl", f"data.cache={root}/cache", f"run.dir={root}/run"
        meshrun("train", "tiny.yaml", *places, f"run.steps={steps}")
        return RunFolder(root / "run")

    assert train(bucket, 4).checkpoint_steps() == [3, 4]
    resumed, unbroken = train(bucket, 6), train(local, 6)
    assert [child.name for child in children(resumed.path / "checkpoints")] == ["5", "6"]
    assert children(bucket / "cache")
    assert [row["step"] for row in resumed.events() if row["event"] == "restore"] == [4]

    rows = [json.loads(line) for line in resumed.metrics_path.read_text().splitlines()]
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert [row["loss"] for row in rows] == [row["loss"] for row in unbroken.metrics()]

    evaluated = json.loads(meshrun("eval", resumed.path, "--json"))
    assert evaluated["loss"] == pytest.approx(unbroken.metrics()[-1]["eval_loss"], rel=1e-6)
    greedy = "--prompt", "3 times", "--max-tokens", 8, "--temperature", 0
    sample = meshrun("sample", resumed.checkpoint_path(5), *greedy)
    assert sample.strip("\n")
    assert sample == meshrun("sample", unbroken.checkpoint_path(5), *greedy)
