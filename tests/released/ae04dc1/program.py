"""Uses every public name of this release. It printed printed.json there, and is never edited."""

import dataclasses
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from PIL import Image

from meshrun.configs import InputError, RunConfig, RunError, load_config
from meshrun.configs.families import OwnConfig
from meshrun.corpus.examples import Examples
from meshrun.models.context import Context
from meshrun.models.decoder import LanguageModel
from meshrun.planner import Plans, plan
from meshrun.trainer import Stopped, TrainResult, layout, sample, train
from meshrun.trainer.tasks import DPO, MLM, SFT, Batch, Classify, Draw, Loss, Pretrain, Rows, Task


class Bigram(LanguageModel):
    def __init__(self, config: OwnConfig, *, rngs: nnx.Rngs, noise: float):
        assert isinstance(config, OwnConfig)
        self.table = nnx.Embed(config.vocab_size, config.d_model, rngs=rngs)
        self.vocab_size, self.noise = config.vocab_size, noise

    @property
    def head_weight(self):
        return self.table.embedding[...]

    def __call__(self, tokens, context: Context):
        x = self.table(tokens) * (context.segments > 0)[..., None] + 0.01 * context.positions[..., None]
        if context.keys is not None:
            x += self.noise * jax.vmap(lambda key: jax.random.normal(key, x.shape[1:]))(context.keys)
        return x, {}


class Numbers(Examples):
    width = 4

    def encode(self, record, source, counts):
        yield np.array(record["numbers"])


class Sums(Task):
    reads = Numbers
    needs_reference = True

    def example(self, row, draw: Draw) -> Rows:
        assert isinstance(draw, Draw)
        tokens = draw.rng.permutation(row) if draw.training else row
        return {"tokens": tokens.astype(np.int32), "weights": np.float32(row.any())}

    def hidden(self, model, batch, keys=None):
        ones = jnp.ones_like(batch["tokens"])
        context = Context(positions=ones.cumsum(1), segments=0 * ones, compute=self.compute)
        return model(batch["tokens"], dataclasses.replace(context, segments=ones, keys=keys))[0].sum((1, 2))

    def with_reference(self, reference, batch: Batch) -> Batch:
        return batch | {"before": self.hidden(reference, batch)}

    def loss(self, model, batch: Batch, keys) -> Loss:
        change = self.hidden(model, batch, keys) - batch["before"]
        errors = batch["weights"] * (change - self.config.task.options["target"]) ** 2
        return Loss(errors.sum(), batch["weights"].sum(), {"change": change.sum()})


class Halved(Pretrain):
    def example(self, row, draw):
        rows = super().example(row=row, draw=draw)
        return rows | {"weights": rows["weights"] * (rows["segments"] == 1)}

    def loss(self, model, batch, keys):
        total, weight, metrics = super().loss(model=model, batch=batch, keys=keys)
        return Loss(total=total / 2, weight=weight, metrics=metrics)


def run(name, **sections):
    keys = {"run": {"dir": name, "steps": 3}, "optimizer": {"lr": 0.01, "warmup_steps": 1}, "log.every": 1}
    config, seen = load_config(name_or_path="quickstart", overrides=keys | sections), []
    result = train(config=config, callback=seen.append)
    assert (type(config), type(result), int(result.state.step), len(seen)) == (RunConfig, TrainResult, 3, 3)
    return [row["loss"] for row in result.metrics], result.state.params


def main():
    pathlib.Path("numbers.jsonl").write_text("".join(f'{{"numbers": [{n}, 1, 2, 3]}}\n' for n in range(40)))
    for n, pixels in enumerate(np.random.default_rng(0).integers(256, size=(16, 4, 4), dtype=np.uint8)):
        pathlib.Path(f"images/{n % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"images/{n % 2}/{n}.png")
    text = {"train": "synthetic", "seq_len": 16}
    bigram = {"family": "program:Bigram", "d_model": 8, "options": {"noise": 0.1}}
    convnet = {"family": "convnet:ConvNet", "image_size": 4, "channels": 1, "options": {"widths": [4]}}
    sums = {"name": "program:Sums", "options": {"target": 1}}
    smoothed = {"name": "convnet:SmoothedClassify", "options": {"smoothing": 0.1}}

    llama, params = run("llama", model={"layers": 1, "d_model": 16}, data=text)
    losses = [
        *llama,
        *run("halved", model=bigram, task={"name": "program:Halved"}, data=text)[0],
        *run("sums", model=bigram, task=sums, data={"train": "numbers.jsonl"})[0],
        *run("convnet", model=convnet, task=smoothed, data={"train": "images"})[0],
    ]
    plans = plan(load_config("llama3-8b"), on="h100:8", tokens=1e9, keep_layout=False)
    assert isinstance(plans, Plans)
    assert all(issubclass(each, Task) for each in (SFT, DPO, MLM, Classify))
    assert all(issubclass(each, Exception) for each in (InputError, RunError, Stopped))
    exact = {
        "weights": sorted(jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(params)),
        "text": sample("llama", "a", max_tokens=6, temperature=0),
        "parameters": plans[0]["parameters"],
        "layout": repr(layout(load_config("llama/config.yaml"), 2)),
    }
    print(json.dumps({"losses": losses, "plan_keys": sorted(plans[0]), "exact": exact}, indent=1))


if __name__ == "__main__":
    main()
