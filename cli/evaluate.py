import argparse
import json

from ..configs import InputError
from ..corpus import load_saved_tokenizer, open_eval
from ..trainer import hosts
from .arguments import Commands, add_command
from .saved_model import add_model, model_of


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "eval", run)
    add_model(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    """Measure a model's loss over all of data.eval."""
    saved, config = model_of(args)
    if config.data.eval is None:
        raise InputError(f"{saved.folder.path} has no evaluation data. Add data.eval=PATH to the command.")
    tokenizer = load_saved_tokenizer(saved.folder.path)
    hosts.join()
    with hosts.leader_first("data"):
        sets = open_eval(config.data, config.model.vocab_size, tokenizer)

    from ..trainer.evaluate import evaluate
    from ..trainer.trained import load_trained

    result = evaluate(*load_trained(saved, config), sets, tokenizer.eos_id, config.eval.batches)
    if not hosts.is_leader():
        return
    if args.json:
        print(json.dumps(result | {"step": saved.step}))
        return
    for name, one in (result["sets"] | ({"all": result} if len(sets) > 1 else {})).items():
        print(f"{name}: loss {one['loss']:.4f} over {one['tokens']:,} tokens")
