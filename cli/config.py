import argparse
import json

from .arguments import Commands, add_command, add_config, config_of


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "config", run)
    add_config(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, not YAML")


def run(args: argparse.Namespace) -> None:
    """Print the resolved config."""
    config = config_of(args)
    print(json.dumps(config.to_dict(), indent=2) if args.json else config.to_yaml().rstrip())
