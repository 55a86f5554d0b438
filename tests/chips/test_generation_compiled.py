"""Generation and GRPO's step, by NVIDIA's real compiler."""

import re

import jax
import numpy as np
import pytest

from meshrun.configs import load_config
from meshrun.diagnostics.aot import compile_step, step_on
from meshrun.diagnostics.collectives import find_collectives
from meshrun.diagnostics.hlo import parse
from meshrun.inference.decoding import Decoding, Rows
from meshrun.inference.sampler import Sampler
from meshrun.inference.served import ServedModel
from meshrun.planner.cluster import compilable
from meshrun.trainer.memory import device_bytes

pytestmark = pytest.mark.chips

# So many words that all logits would dwarf a chunk of them.
ROWS, SLOTS, VOCAB = 32, 8192, 262_144
KEYS = [
    f"model={{layers: 4, d_model: 512, heads: 4, kv_heads: 2, mlp_dim: 1536, vocab_size: {VOCAB}}}",
    "mesh={fsdp: 2, tensor: 2}",
]


def test_generating_holds_one_cache_gathers_no_weights_and_nothing_of_length_by_length():
    step, compiler = step_on(load_config("quickstart", KEYS), compilable("h100:4"))
    served = ServedModel(step.model)
    program, layout, definition = Decoding(served, ROWS, SLOTS), served.model.layout, step.model.definition
    weights = jax.tree.map(
        lambda x, axes: layout.place(x.update(dtype="bfloat16"), axes), definition.shapes, definition.axes
    )

    def whole(*shape, dtype=np.int32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=layout.sharding())

    rows = Rows(whole(ROWS, SLOTS), *[whole(ROWS)] * 4)
    prefill = program.prefill.trace(weights, program.shapes, 256, whole(4, SLOTS), whole(4), whole(ROWS, 2))
    decode = program.decode.trace(
        weights, program.shapes, Sampler(), rows, whole(3, dtype=np.uint32), whole(1), whole()
    )
    cache = device_bytes(program.shapes)
    assert cache == pytest.approx(ROWS * SLOTS * 4 * 2 * 2 * 128 * 2 / 4, rel=0.01)
    for traced in (prefill, decode):
        compiled = compiler(traced, {})
        assert compiled.added_bytes < 0.4 * cache
        assert not re.search(rf"\[[\d,]*{SLOTS},[\d,]*{SLOTS}", compiled.text)
    # The largest is a step's logits.
    assert max(each.bytes for each in find_collectives(parse(compiled.text), layout)) <= ROWS * VOCAB * 4


def test_a_grpo_step_with_a_reference_never_holds_all_logits():
    task = "task={name: grpo, rewards: [exact_match], beta: 0.04, max_tokens: 3072}"
    config = load_config(
        "quickstart", [*KEYS, task, "data={seq_len: 4096, batch_size: 32}", "step.remat=full"]
    )
    compiled = compile_step(*step_on(config, compilable("h100:4")))
    assert compiled.added_bytes < 0.5 * 32 * 3072 * VOCAB * 4 / 4
