import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from meshrun.configs.optimizer import OptimizerConfig
from meshrun.trainer.optim.optimizers import built_in_optimizer
from meshrun.trainer.optim.schedules import make_schedule
from tests.support import assert_trees_close, packed_batch, step_of

AXES = {"matrix": ("layers", "mlp", "embed"), "scale": ("layers", None), "table": ("vocab", "embed")}
SHAPES = {"matrix": (3, 160, 128), "scale": (3, 128), "table": (256, 128)}
ADAM = {"b1": 0.9, "b2": 0.95}
REFERENCES = {
    "adamw": lambda name, decay: optax.adamw(0.1, **ADAM, weight_decay=decay),
    "sgd": lambda name, decay: optax.chain(
        optax.trace(0.9), optax.add_decayed_weights(decay), optax.scale(-0.1)
    ),
    "adafactor": lambda name, decay: optax.adafactor(0.1, weight_decay_rate=0.1 * decay),
    "muon": lambda name, decay: (
        optax.contrib.muon(0.1, weight_decay=decay, consistent_rms=0.2)
        if name == "matrix"
        else optax.adamw(0.1, **ADAM, weight_decay=decay)
    ),
}


def descend(optimizer, params, gradients):
    state, optimizer = optimizer.init(params), optax.with_extra_args_support(optimizer)
    for gradient in gradients:
        updates, state = optimizer.update(gradient, state, params, learning_rate=0.1)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize("name", REFERENCES)
def test_stacked_weights_move_as_each_layer_would_alone(name):
    rng = np.random.default_rng(0)
    # Layers of very different size, so that a statistic taken over the whole stack would show.
    params, *gradients = (
        {
            key: (rng.normal(size=shape).T * 4 ** rng.normal(size=shape[0])).T.astype("f")
            for key, shape in SHAPES.items()
        }
        for _ in range(3)
    )
    optimizer = built_in_optimizer(OptimizerConfig(name=name), AXES)
    ours = jax.jit(lambda params, gradients: descend(optimizer, params, gradients))(params, gradients)
    for key in SHAPES:
        reference = REFERENCES[name](key, 0.0 if key == "scale" else 0.1)
        alone = jax.jit(lambda params, gradients, reference=reference: descend(reference, params, gradients))
        for layer in [...] if key == "table" else range(3):
            expected = alone(params[key][layer], [gradient[key][layer] for gradient in gradients])
            np.testing.assert_allclose(ours[key][layer], expected, rtol=1e-4, atol=1e-5)


def test_weight_decay_spares_stacked_norm_scales():
    params = {key: jnp.ones(shape) for key, shape in SHAPES.items()}
    after = descend(built_in_optimizer(OptimizerConfig(), AXES), params, [optax.tree.zeros_like(params)])
    np.testing.assert_allclose(after["matrix"], 0.99)
    np.testing.assert_array_equal(after["scale"], 1.0)


@pytest.mark.parametrize("name", ["adafactor", pytest.param("muon", marks=pytest.mark.slow)])
def test_state_is_sharded_and_steps_as_on_one_device(name):
    keys = (f"optimizer={{name: {name}, warmup_steps: 0}}", "model.d_model=128", "model.mlp_dim=128")
    one, many = step_of(*keys), step_of(*keys, "mesh={fsdp: 2, tensor: 2}", devices=4)
    states = [p.jitted(p.initialise(), packed_batch(p.config))[0] for p in (many, one)]
    assert_trees_close(states[0].params, states[1].params, atol=2e-5)
    large = [array for array in jax.tree.leaves(states[0].opt_state) if array.size > 2048]
    assert not any(array.is_fully_replicated for array in large)


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({"schedule": "cosine"}, {0: 0, 5: 5e-4, 10: 1e-3, 35: 8.682e-4, 60: 5.5e-4, 110: 1e-4, 500: 1e-4}),
        ({"schedule": "linear"}, {5: 5e-4, 35: 7.75e-4, 110: 1e-4, 500: 1e-4}),
        ({"schedule": "constant"}, {5: 5e-4, 10: 1e-3, 500: 1e-3}),
        ({"schedule": "wsd"}, {5: 5e-4, 88: 1e-3, 99: 5.5e-4, 110: 1e-4, 500: 1e-4}),
        ({"warmup_steps": 0}, {0: 1e-3, 55: 5.5e-4}),
        ({"warmup_steps": 1000}, {100: 1e-4}),
        ({"decay_steps": 20}, {15: 5.5e-4, 20: 1e-4}),
        ({"lr": 0, "min_lr": 1e-4}, {0: 0, 50: 0, 500: 0}),
    ],
)
def test_schedules(keys, rates):
    schedule = make_schedule(OptimizerConfig(**{"warmup_steps": 10} | keys), run_steps=110)
    assert {step: float(schedule(step)) for step in rates} == pytest.approx(rates, rel=1e-4)
