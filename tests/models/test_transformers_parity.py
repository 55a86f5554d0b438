"""Logits and gradients against Transformers, through the fixtures that references/make.py writes."""

from pathlib import Path

import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from meshrun.models.context import Context
from meshrun.planner.counts import parameters
from meshrun.trainer.data.packing import pack
from tests.support import assert_trees_close, program

SHAPE = "layers: 2, d_model: 16, heads: 4, mlp_dim: 24, vocab_size: 50, norm_eps: 1e-3"


def pad_vocabulary(table):
    return np.pad(table, [(0, 128 - len(table)), (0, 0)])


def llama_weights(get, dense=("gate", "up", "down")):
    def stacked(name):
        return np.stack([get(f"model.layers.{layer}.{name}.weight") for layer in range(2)])

    attention = {"query": "q", "key": "k", "value": "v", "out": "o"}
    return {
        "embedding.weight": pad_vocabulary(get("model.embed_tokens.weight")),
        "head.weight": pad_vocabulary(get("lm_head.weight")),
        "norm.scale": get("model.norm.weight"),
        "stack.block.attention_norm.scale": stacked("input_layernorm"),
        "stack.block.mlp_norm.scale": stacked("post_attention_layernorm"),
        **{f"stack.block.attention.{a}.weight": stacked(f"self_attn.{b}_proj") for a, b in attention.items()},
        **{f"stack.block.mlp.{name}.weight": stacked(f"mlp.{name}_proj") for name in dense},
    }


def mixtral_weights(get):
    def stacked(name):
        return np.stack([get(f"model.layers.{layer}.mlp.{name}") for layer in range(2)])

    gate, up = np.split(stacked("experts.gate_up_proj").mT, 2, axis=-1)
    mlp = {
        "router.weight": stacked("gate.weight"),
        "gate": gate,
        "up": up,
        "down": stacked("experts.down_proj").mT,
    }
    return llama_weights(get, dense=()) | {f"stack.block.mlp.{name}": value for name, value in mlp.items()}


def gpt2_weights(get):
    def stacked(name):
        return np.stack([get(f"transformer.h.{layer}.{name}").T for layer in range(2)])

    weights = {
        "embedding.weight": pad_vocabulary(get("transformer.wte.weight")),
        "positions.weight": get("transformer.wpe.weight"),
    }
    for ours, theirs in (("scale", "weight"), ("bias", "bias")):
        weights[f"norm.{ours}"] = get(f"transformer.ln_f.{theirs}")
        weights[f"stack.block.attention_norm.{ours}"] = stacked(f"ln_1.{theirs}")
        weights[f"stack.block.mlp_norm.{ours}"] = stacked(f"ln_2.{theirs}")
        for name, part in zip(
            ("query", "key", "value"), np.split(stacked(f"attn.c_attn.{theirs}"), 3, 1), strict=True
        ):
            weights[f"stack.block.attention.{name}.{theirs}"] = part
        for name, source in {
            "attention.out": "attn.c_proj",
            "mlp.up": "mlp.c_fc",
            "mlp.down": "mlp.c_proj",
        }.items():
            weights[f"stack.block.{name}.{theirs}"] = stacked(f"{source}.{theirs}")
    return weights


FAMILIES = {
    "llama": (llama_weights, "kv_heads: 2, head_dim: 8, rope_theta: 500"),
    "mixtral": (
        mixtral_weights,
        "kv_heads: 2, rope_theta: 500, experts: 4, sliding_window: 5, balance_loss: 0, router_z_loss: 0",
    ),
    "gpt2": (gpt2_weights, "max_positions: 12"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_loss_and_gradients_match(family):
    rename, keys = FAMILIES[family]
    reference = np.load(Path(__file__).parent / "references" / f"{family}.npz")
    params, expected = (
        unflatten_dict(rename(lambda name, kind=kind: reference[f"{kind}/{name}"]), sep=".")
        for kind in ("weight", "gradient")
    )
    ours = program(f"model={{family: {family}, {SHAPE}, {keys}}}", "data.seq_len=12", "data.batch_size=2")
    batch = pack(list(reference["tokens"]), 12, eos_id=-1)

    def logits(params):
        model = ours.blueprint.bind(params)
        return model.logits(model(batch["tokens"], Context(batch["positions"], batch["segments"]))[0])

    np.testing.assert_allclose(ours.jit(logits)(params), reference["logits"], atol=1e-4)
    loss, gradients = ours.jit(ours.step.gradients)(params, batch, 0)
    np.testing.assert_allclose(loss.total / loss.weight, reference["loss"], rtol=1e-5)
    assert_trees_close(gradients, expected, atol=1e-5)
    assert parameters(ours.config.model) == sum(
        reference[k].size for k in reference if k.startswith("weight/")
    )
    assert jax.tree.structure(params) == jax.tree.structure(ours.blueprint.shapes)
