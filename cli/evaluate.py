import argparse
import json

from ..common.errors import InputError
from ..corpus import open_eval
from ..inference.source import open_model
from ..runtime import distributed, hosts
from ..runtime.console import say
from ..runtime.environment import simulate_cpu_devices
from ..trainer.past import seen_by
from .arguments import Commands, add_command, add_model


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "eval", run)
    add_model(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    """Measure a model's loss over all of data.eval."""
    simulate_cpu_devices(args.cpu_devices)
    info, config, tokenizer = open_model(args.model, args.words)
    if config.data.eval is None:
        raise InputError(f"{args.model} has no evaluation data. Add data.eval=PATH to the command.")
    distributed.join()
    with hosts.leader_first("data"):
        corpus = open_eval(config, tokenizer, info and seen_by(info, config))

    from ..inference.weights import load_weights, model_here
    from ..trainer.evaluate import evaluate
    from ..trainer.objective import Objective

    for note in corpus.notes:
        say(note)
    objective = Objective(model_here(config))
    result = evaluate(objective, *load_weights(info, objective.model, objective.task.needs_reference), corpus)
    if not hosts.is_leader():
        return
    if args.json:
        print(json.dumps(result | {"step": info and info.step}))
        return
    for name, one in (result["sets"] | ({"all": result} if len(corpus.eval) > 1 else {})).items():
        accuracy = f", accuracy {one['accuracy']:.2%}" if "accuracy" in one else ""
        counted = f"{one['tokens']:,} {'examples' if accuracy else 'tokens'}"
        bits = f", {one['bits_per_byte']:.4f} bits per byte" if "bits_per_byte" in one else ""
        print(f"{name}: loss {one['loss']:.4f}{accuracy} over {counted}{bits}")
