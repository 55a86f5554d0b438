import argparse
import os
import sys

from ..common.errors import InputError
from ..common.paths import as_path
from ..configs.families import CustomConfig
from ..configs.hub.config_json import config_for_hub
from ..configs.hub.init_from import describe
from ..inference.exporting.destination import check_destination, filling
from ..inference.exporting.lineage import lineage_of
from ..inference.source import open_model
from ..runtime.environment import configure_jax
from .arguments import MODEL_HELP, Commands, add_command, add_ema


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "export", run)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("folder", metavar="FOLDER", help="new or empty")
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="by default the narrowest that changes no weight",
    )
    add_ema(parser)
    parser.add_argument("--adapter", action="store_true", help="write LoRA's adapters for PEFT, not merged")


def run(args: argparse.Namespace) -> None:
    """Write a model as a Hugging Face folder."""
    (info, config, tokenizer), folder = open_model(args.model, ema=args.ema), as_path(args.folder)
    if isinstance(config.model, CustomConfig):
        raise InputError(f"Transformers does not know {config.model.family}. Open the checkpoint with Orbax.")
    if args.adapter and not (config.model.lora and config.model.init_from):
        raise InputError("--adapter needs a run with model.lora and model.init_from. Leave the flag out.")
    check_destination(folder)
    lineage = lineage_of(info) if info and args.adapter else None
    hf_config = {} if lineage else config_for_hub(config.model.as_family(), config.data.seq_len)
    os.environ["JAX_PLATFORMS"] = "cpu"  # Whatever accelerator is here may be busy training.
    configure_jax()
    from ..inference.exporting.export import export_adapter, export_model

    with filling(folder):
        if lineage:
            export_adapter(lineage, tokenizer, folder, args.dtype)
        else:
            has_tokenizer = info or describe(args.model)[1]
            export_model(info, config, hf_config, tokenizer if has_tokenizer else None, folder, args.dtype)
    print(f"Wrote {folder}.", file=sys.stderr)
