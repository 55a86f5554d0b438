"""What `log.norms` adds to a step on the devices at hand, and whether it changes a loss.

    python benchmarks/norms_cost.py [CONFIG] [key=value ...] [--rounds N]

The two compiled steps take turns, `log.every` steps at a time, so that a busy machine slows both alike.
"""

import argparse
import statistics
import time

import jax

from meshrun.cli.arguments import add_config, config_of
from meshrun.models.sharded import ShardedModel
from meshrun.trainer.data.loader import TrainBatches, placed
from meshrun.trainer.plan import data_of
from meshrun.trainer.step import TrainStep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_config(parser)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    config, corpus = data_of(config_of(args))
    config = config.with_keys("model", vocab_size=corpus.vocab_size)
    steps = [
        TrainStep(ShardedModel.on(config.with_keys("log", norms=x), jax.devices())) for x in (False, True)
    ]
    objective, frozen, rows = (
        steps[0].objective,
        steps[0].initial_frozen(),
        range(config.data.batch_size_at(1)),
    )
    batch = placed(TrainBatches(objective.task, corpus).read(0, rows), rows, objective.shapes_of(len(rows)))
    states, seconds, losses = [step.initial_state() for step in steps], ([], []), ([], [])

    for turn in range(args.rounds + 1):
        for n in (0, 1) if turn % 2 else (1, 0):
            began, metrics = time.perf_counter(), {}
            for _ in range(config.log.every):
                states[n], metrics = steps[n].jitted(states[n], batch, frozen, steps[n].rates(states[n].step))
            losses[n].append(steps[n].logged((turn + 1) * config.log.every, metrics)["loss"])
            seconds[n].append((time.perf_counter() - began) / config.log.every)

    ratios = [on / off - 1 for off, on in zip(*seconds, strict=True)][1:]  # The first round compiles.
    low, middle, high = statistics.quantiles(ratios)
    print(
        f"A step takes {1000 * statistics.median(seconds[0][1:]):.2f} ms on {jax.devices()[0].device_kind}."
    )
    print(f"With log.every={config.log.every}, norms add {middle:.1%} (quartiles {low:.1%} and {high:.1%}).")
    print(f"The losses are {'the same' if losses[0] == losses[1] else 'not the same'}, bit for bit.")


if __name__ == "__main__":
    main()
