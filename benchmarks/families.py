"""A training step of a 50M Qwen 3.5 and of a 50M DeepSeek on the CPU, against Transformers' back to back.

    python benchmarks/families.py TORCH_PYTHON [--families qwen3_5] [--rounds 3]

Both sides train in float32 with AdamW and clipping, on 8 rows of 256 random tokens. Transformers builds its model
from the config.json that meshrun would export, and uses fused AdamW and its default kernels.
"""

import argparse
import json
import statistics
import subprocess
import tempfile

import against_peers

from meshrun.configs import load_config
from meshrun.configs.hub.config_json import config_for_hub
from meshrun.planner.counts import parameters

DATA = ("data={train: synthetic, seq_len: 256, batch_size: 8}", "run.steps=10")
MODELS = {
    "qwen3_5": "layers: 8, d_model: 576, heads: 6, kv_heads: 2, head_dim: 96, mlp_dim: 1728, "
    "linear_heads: 12, linear_key_heads: 6, linear_key_dim: 64",
    "deepseek_v3": "layers: 7, d_model: 384, heads: 6, head_dim: 96, query_rank: 192, kv_rank: 128, mlp_dim: 160, "
    "dense_mlp_dim: 1152, experts: 32, experts_per_token: 4, expert_groups: 4, groups_per_token: 2",
}
IN_TRANSFORMERS = """
import json, statistics, sys, time, torch, transformers as hf
model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**json.loads(sys.argv[1]), use_cache=False))
adamw, seconds = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
for _ in range(10):
    began, tokens = time.perf_counter(), torch.randint(model.config.vocab_size, (8, 256))
    adamw.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    adamw.step()
    seconds.append(time.perf_counter() - began)
print(statistics.median(seconds[3:]))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", metavar="TORCH_PYTHON")
    parser.add_argument("--families", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print("| family | parameters | meshrun, s | Transformers, s | our speed |\n|---|---|---|---|---|")
    for family in args.families:
        keys = [f"model={{family: {family}, vocab_size: 8192, {MODELS[family]}}}", *DATA]
        model = load_config("quickstart", keys).model
        peer = [args.python, "-c", IN_TRANSFORMERS, json.dumps(config_for_hub(model, 256))]
        with tempfile.TemporaryDirectory() as cache:
            rounds = [
                (against_peers.ours(keys, cache).step_seconds, float(subprocess.check_output(peer)))
                for _ in range(args.rounds)
            ]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"| {family} | {parameters(model) / 1e6:.0f}M | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
