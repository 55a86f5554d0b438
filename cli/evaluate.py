import argparse
import json

from ..configs import InputError
from ..corpus import open_eval
from ..trainer import hosts, joining
from ..trainer.environment import simulate_cpu_devices
from ..trainer.progress import say
from ..trainer.saved_model import open_model
from .arguments import Commands, add_command, add_model


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "eval", run)
    add_model(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    """Measure a model's loss over all of data.eval."""
    simulate_cpu_devices(args.cpu_devices)
    saved, config, tokenizer = open_model(args.model, args.words)
    if config.data.eval is None:
        raise InputError(f"{args.model} has no evaluation data. Add data.eval=PATH to the command.")
    joining.join()
    with hosts.leader_first("data"):
        corpus = open_eval(config, tokenizer)

    from ..trainer.evaluate import evaluate
    from ..trainer.trained import load_trained

    for note in corpus.notes:
        say(note)
    result = evaluate(*load_trained(saved, config), corpus)
    if not hosts.is_leader():
        return
    if args.json:
        print(json.dumps(result | {"step": saved and saved.step}))
        return
    for name, one in (result["sets"] | ({"all": result} if len(corpus.eval) > 1 else {})).items():
        accuracy = f", accuracy {one['accuracy']:.2%}" if "accuracy" in one else ""
        print(
            f"{name}: loss {one['loss']:.4f}{accuracy} over {one['tokens']:,} {'examples' if accuracy else 'tokens'}"
        )
