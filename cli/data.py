import argparse
import itertools
import json
import re

from ..corpus import prepare
from ..trainer.environment import configure_jax
from ..trainer.start import data_of
from .arguments import Commands, add_command, add_config, at_least, config_of


def add_to(commands: Commands) -> None:
    actions = commands.add_parser("data", help="Tokenise the corpus, or show a batch.").add_subparsers(
        required=True
    )
    parser = add_command(actions, "prepare", run_prepare)
    add_config(parser)
    parser.add_argument("--shard", type=_shard, metavar="I/N", help="do only share I of N, counted from 0")
    parser = add_command(actions, "show", run_show)
    add_config(parser)
    parser.add_argument("--step", type=at_least(1), default=1, metavar="N", help="counted from 1")
    parser.add_argument("--json", action="store_true", help="print the batch's arrays")


def run_prepare(args: argparse.Namespace) -> None:
    """Tokenise the corpus into the cache. `train` does this too when it has to."""
    config = config_of(args)
    print(prepare(config.data, args.shard, config.model.vocab_size))


def run_show(args: argparse.Namespace) -> None:
    """Print exactly what a step trains on."""
    config = config_of(args)
    data, corpus = data_of(config)
    configure_jax()
    from ..trainer.data.batches import TrainBatches

    batches, rows = TrainBatches(data, corpus, config.run.seed), range(config.data.batch_size)
    batch = {name: array.tolist() for name, array in batches.read(args.step - 1, rows).items()}
    if args.json:
        print(json.dumps(batch))
        return
    for row in rows:
        print(
            f"row {row}, from {batches.source(args.step - 1, row)}: {sum(batch['weights'][row]):.0f} targets"
        )
        pairs = zip(batch["segments"][row], batch["tokens"][row], strict=True)
        for _, document in itertools.groupby(pairs, key=lambda pair: pair[0]):
            ids = [token for _, token in document]
            ended = ids[-1] == corpus.tokenizer.eos_id
            print(f"  {corpus.tokenizer.decode(ids[: len(ids) - ended])!r}" + " <end>" * ended)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"write I/N with I from 0 to N - 1, such as 0/4, not {text}")
    return int(match[1]), int(match[2])
