import argparse

from ..runtime import hosts
from ..runtime.environment import simulate_cpu_devices
from ..trainer import sample
from .arguments import Commands, add_command, add_model, at_least

_OPTIONS = ("chat", "max_tokens", "temperature", "top_k", "top_p", "seed")


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "sample", run)
    add_model(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT")
    parser.add_argument("--chat", action="store_true", help="put the prompt into the chat template")
    parser.add_argument("--max-tokens", type=at_least(0), default=200, metavar="N")
    parser.add_argument("--temperature", type=at_least(0.0), default=1.0, metavar="T", help="0 is greedy")
    parser.add_argument("--top-k", type=at_least(1), metavar="K", help="draw among the K likeliest tokens")
    parser.add_argument(
        "--top-p", type=float, default=1.0, metavar="P", help="draw among the fewest that hold P"
    )
    parser.add_argument("--seed", type=at_least(0), default=0)


def run(args: argparse.Namespace) -> None:
    """Print a model's continuation of a prompt."""
    simulate_cpu_devices(args.cpu_devices)
    text = sample(
        args.model, args.prompt, overrides=args.words, **{name: getattr(args, name) for name in _OPTIONS}
    )
    if hosts.is_leader():
        print(text)
