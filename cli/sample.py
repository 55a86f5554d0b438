import argparse

import numpy as np

from ..configs import InputError
from ..corpus import Tokenizer
from ..corpus.chat import Chat, stop_ids
from ..corpus.tokens import Ids
from ..trainer import hosts
from .arguments import Commands, add_command, at_least
from .saved_model import add_model, model_of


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
    if not 0 < args.top_p <= 1:
        raise InputError(f"--top-p is a probability above 0 and at most 1, not {args.top_p}.")
    saved, config, tokenizer = model_of(args)
    if not config.model.causal:
        raise InputError(f"model.family={config.model.family} does not generate text. Use `meshrun eval`.")
    prompt = _as_a_turn(args.prompt, tokenizer) if args.chat else tokenizer.encode(args.prompt)
    if not len(prompt):
        prompt = np.array([tokenizer.eos_id])
    hosts.join()

    from ..models.blueprint import overlaid
    from ..trainer.sample import Sampler, generate
    from ..trainer.trained import load_trained

    sampler = Sampler(args.temperature, args.top_k, args.top_p)
    program, params, frozen = load_trained(saved, config)
    tokens = generate(
        program, overlaid(frozen, params), prompt, args.max_tokens, sampler, stop_ids(tokenizer), args.seed
    )
    if hosts.is_leader():
        print(tokenizer.decode(tokens))


def _as_a_turn(prompt: str, tokenizer: Tokenizer) -> Ids:
    if not (template := tokenizer.settings.get("chat_template")):
        raise InputError("--chat needs a chat template, and this model has none. Leave the flag out.")
    try:
        text = Chat(tokenizer, template).render([{"role": "user", "content": prompt}], reply=True)
    except ValueError as error:
        raise InputError(f"--prompt: {error}") from None
    return tokenizer.encode_chat([text])[0]
