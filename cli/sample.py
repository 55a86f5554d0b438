import argparse
import json

from ..inference.loading import Unloaded
from ..inference.prompt_files import read_prompts
from ..inference.requests import Sampling
from ..runtime import hosts
from ..runtime.console import clean_stdout
from ..runtime.environment import simulate_cpu_devices
from .arguments import Commands, add_command, add_model, at_least


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "sample", run)
    add_model(parser)
    given = parser.add_mutually_exclusive_group()
    given.add_argument("--prompt", default="", metavar="TEXT")
    given.add_argument("--prompts", metavar="FILE", help="JSON Lines with `prompt`: text or messages")
    parser.add_argument(
        "--chat", action="store_true", help="put text into the chat template, as a user's turn"
    )
    parser.add_argument("--max-tokens", type=at_least(0), default=200, metavar="N")
    parser.add_argument("--temperature", type=at_least(0.0), default=1.0, metavar="T", help="0 is greedy")
    parser.add_argument("--top-k", type=at_least(1), metavar="K", help="draw among the K likeliest tokens")
    parser.add_argument(
        "--top-p", type=float, default=1.0, metavar="P", help="draw among the fewest that hold P"
    )
    parser.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="end there; may be repeated"
    )
    parser.add_argument("--seed", type=at_least(0), default=0)
    parser.add_argument(
        "--json", action="store_true", help="a line for each: text, tokens, logprobs and finish"
    )


def run(args: argparse.Namespace) -> None:
    """Print a model's continuation of each prompt."""
    simulate_cpu_devices(args.cpu_devices)
    sampling = Sampling(args.max_tokens, args.temperature, args.top_k, args.top_p, args.stop, args.seed)
    unloaded, from_file = Unloaded(args.model, args.words, args.ema), args.prompts is not None
    reader = unloaded.reader
    prompts = (
        read_prompts(args.prompts, reader, args.chat)
        if from_file
        else reader.prompts([args.prompt], args.chat)
    )
    with clean_stdout():
        completions = unloaded.load().complete(prompts, sampling, progress=from_file)
    for number, completion in enumerate(completions if hosts.is_leader() else (), 1):
        heading = f"--- {number} ---\n" if from_file else ""
        print(json.dumps(completion._asdict()) if args.json else heading + completion.text)
