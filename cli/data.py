import argparse
import itertools
import json
import re
from collections.abc import Iterator

import numpy as np

from ..common.errors import InputError
from ..common.paths import as_path
from ..corpus import Tokenizer, prepare
from ..corpus.examples.prompts import unpack_prompt
from ..corpus.sources import training_texts
from ..corpus.tokenizer.bpe import train_bpe
from ..inference.exporting.destination import check_destination, filling
from ..runtime.console import say
from ..runtime.environment import configure_jax
from ..trainer.plan import data_of
from .arguments import Commands, add_command, add_config, at_least, config_of


def add_to(commands: Commands) -> None:
    actions = commands.add_parser(
        "data", help="Tokenise the corpus, show a batch, or train a tokenizer."
    ).add_subparsers(required=True)
    parser = add_command(actions, "prepare", run_prepare)
    add_config(parser)
    parser.add_argument("--shard", type=_shard, metavar="I/N", help="do only share I of N, counted from 0")
    parser = add_command(actions, "show", run_show)
    add_config(parser)
    parser.add_argument("--step", type=at_least(1), default=1, metavar="N", help="counted from 1")
    parser.add_argument("--json", action="store_true", help="print the batch's arrays")
    parser = add_command(actions, "tokenizer", run_tokenizer)
    add_config(parser)
    parser.add_argument("--out", "--output", required=True, metavar="DIR", help="new or empty")
    parser.add_argument(
        "--vocab-size", type=int, metavar="N", help="with the end token; model.vocab_size by default"
    )
    parser.add_argument(
        "--sample-bytes",
        type=at_least(1),
        default=100_000_000,
        metavar="N",
        help="the most text to learn from; 100 MB by default",
    )


def run_prepare(args: argparse.Namespace) -> None:
    """Tokenise the corpus into the cache. `train` does this too when it has to."""
    print(prepare(config_of(args), args.shard))


def run_tokenizer(args: argparse.Namespace) -> None:
    """Train a byte-level BPE tokenizer on data.train."""
    config, folder, size = config_of(args), as_path(args.out), 0
    if (wanted := config.model.vocab_size if args.vocab_size is None else args.vocab_size) is None:
        raise InputError("The tokenizer needs a size. Add one, as in --vocab-size 32768.")
    check_destination(folder)

    def texts() -> Iterator[str]:
        nonlocal size
        for text in training_texts(config.data, args.sample_bytes):
            size += len(text.encode())
            yield text

    tokenizer = train_bpe(texts(), wanted)
    with filling(folder):
        tokenizer.save(folder)
    print(f"Learnt {tokenizer.vocab_size:,} tokens from {size:,} bytes. Use data.tokenizer={folder}.")
    if tokenizer.vocab_size < wanted:
        print(
            f"That text has too few distinct words for {wanted:,} tokens. Add text, or raise --sample-bytes."
        )


def run_show(args: argparse.Namespace) -> None:
    """Print exactly what a step trains on."""
    config, corpus = data_of(config_of(args))
    if (first := config.data.branch_step + 1) > args.step:
        raise InputError(
            f"Step {args.step} was the parent's, with another batch size or length. "
            f"Use --step {first} or later, or name the parent's config."
        )
    for note in corpus.notes:
        say(note)
    configure_jax()
    from ..trainer.data.loader import TrainBatches
    from ..trainer.tasks import make_task

    batches, rows = (
        TrainBatches(make_task(config), corpus),
        range(config.stored_data.batch_size_at(args.step)),
    )
    batch = batches.read(args.step - 1, rows)
    if config.task.on_policy:  # The completions depend on the step's weights.
        tokens, records = zip(*map(unpack_prompt, batch["prompt"]), strict=True)
        if args.json:
            print(json.dumps({"prompts": tokens, "records": records}))
            return
        for row in rows:
            source, times = batches.source(args.step - 1, row), config.task.samples
            print(f"prompt {row}, from {source}: {len(tokens[row])} tokens, completed {times} x")
            print(f"  {corpus.tokenizer.decode(tokens[row])!r}")
            if columns := {name: value for name, value in records[row].items() if name != "prompt"}:
                print(f"  for the rewards: {columns}")
        return
    if args.json:
        print(json.dumps({name: array.tolist() for name, array in batch.items()}))
        return
    for row in rows:
        arrays, source = (
            {name: array[row] for name, array in batch.items()},
            batches.source(args.step - 1, row),
        )
        if "targets" in arrays:
            print(f"row {row}, from {source}: {arrays['weights'].sum():.0f} targets")
            for document in _documents(arrays, corpus.tokenizer, config.task.name):
                print(f"  {document}")
        elif "labels" in arrays:
            tokens = arrays["tokens"][arrays["segments"] > 0] if "tokens" in arrays else None
            what = (
                f"{arrays['images'].shape} image" if tokens is None else repr(corpus.tokenizer.decode(tokens))
            )
            print(f"row {row}, from {source}: {config.to_keys()['model.labels'][arrays['labels']]}: {what}")
        else:
            print(f"row {row}, from {source}: {arrays}")


def _documents(row: dict[str, np.ndarray], tokenizer: Tokenizer, task: str) -> Iterator[str]:
    """Trained tokens stand in «», unless all are."""
    tokens, trained = row["tokens"], np.roll(row["weights"], 1, -1)
    if task == "mlm":
        tokens, trained = row["targets"], row["weights"]
    for segments, ids, marks in zip(*map(np.atleast_2d, (row["segments"], tokens, trained)), strict=True):
        for segment in range(1, segments.max() + 1):
            here = segments == segment
            if task == "pretrain":
                ended = bool(ids[here][-1] == tokenizer.eos_id)
                yield repr(tokenizer.decode(ids[here][: here.sum() - ended])) + (" <end>" if ended else "")
                continue
            runs = itertools.groupby(zip(marks[here], ids[here], strict=True), key=lambda pair: pair[0])
            texts = ((mark, tokenizer.decode(token for _, token in run)) for mark, run in runs)
            yield repr("".join(f"«{text}»" if mark else text for mark, text in texts))


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"write I/N with I from 0 to N - 1, such as 0/4, not {text}")
    return int(match[1]), int(match[2])
