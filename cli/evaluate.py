import argparse
import json
from typing import Any

from ..checkpointing.info import CheckpointInfo
from ..common.errors import InputError
from ..common.tables import Table
from ..configs import RunConfig
from ..corpus import Tokenizer, open_eval
from ..inference.harness import Benchmarks, Scores
from ..inference.source import open_model
from ..runtime import distributed, hosts
from ..runtime.console import clean_stdout, say
from ..runtime.environment import simulate_cpu_devices
from ..trainer.past import seen_by
from .arguments import Commands, add_command, add_model, at_least

_OF_TASKS = ("include_path", "limit", "num_fewshot", "chat")


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "eval", run)
    add_model(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    add = parser.add_argument_group("benchmarks, with the `eval` extra").add_argument
    add("--tasks", metavar="A,B", help="tasks, groups or tags of lm-evaluation-harness, in place of the loss")
    add("--include-path", metavar="DIR", help="a folder with YAML files of your own tasks")
    add("--limit", type=at_least(1), metavar="N", help="only the first N documents of each task")
    add("--num-fewshot", type=at_least(0), metavar="N", help="solved examples in each prompt")
    add("--chat", action="store_true", default=None, help="put the prompts through the chat template")
    add("--confirm-run-unsafe-code", action="store_true", help="let tasks execute code that the model writes")


def run(args: argparse.Namespace) -> None:
    """Measure a model's loss over all of data.eval, or its scores on benchmarks."""
    simulate_cpu_devices(args.cpu_devices)
    given = {key: value for key in ("tasks", *_OF_TASKS) if (value := getattr(args, key)) is not None}
    overrides = [*args.words, *(f"eval.{key}={json.dumps(value)}" for key, value in given.items())]
    info, config, tokenizer = open_model(args.model, overrides, args.ema)
    if config.eval.tasks:
        return _run_benchmarks(args, info, config, tokenizer)
    if given or args.confirm_run_unsafe_code:
        raise InputError(
            "The flags for benchmarks need some to run. Name them, as in --tasks hellaswag,gsm8k."
        )
    if config.data.eval is None:
        raise InputError(
            f"{args.model} has no evaluation data. Add data.eval=PATH to the command, or --tasks for benchmarks."
        )
    distributed.join()
    with hosts.leader_first("data"):
        corpus = open_eval(config, tokenizer, info and seen_by(info, config))

    from ..inference.weights import load_weights, model_here
    from ..trainer.evaluate import evaluate
    from ..trainer.objective import Objective

    for note in corpus.notes:
        say(note)
    with clean_stdout():
        objective = Objective(model_here(config))
        weights = load_weights(info, objective.model, objective.task.needs_reference)
        result = evaluate(objective, *weights, corpus)
    if not hosts.is_leader():
        return
    if args.json:
        print(json.dumps(result | {"step": info and info.step}))
        return
    for name, one in (result["sets"] | ({"all": result} if len(corpus.eval) > 1 else {})).items():
        if config.task.on_policy:
            print(f"{name}: {_of_completions(one)}")
            continue
        accuracy = f", accuracy {one['accuracy']:.2%}" if "accuracy" in one else ""
        counted = f"{one['tokens']:,} {'examples' if accuracy else 'tokens'}"
        bits = f", {one['bits_per_byte']:.4f} bits per byte" if "bits_per_byte" in one else ""
        print(f"{name}: loss {one['loss']:.4f}{accuracy} over {counted}{bits}")


def _of_completions(result: dict[str, Any]) -> str:
    names = [name for name in result if name.partition("/")[0] == "reward"] or ["loss"]
    names += [name for name in ("completion_length", "entropy", "kl") if name in result]
    counted = f" over {result['tokens']:,} completions" if "reward" in result else ""
    return ", ".join(f"{name} {result[name]:.4f}" for name in names) + counted


def _run_benchmarks(
    args: argparse.Namespace, info: CheckpointInfo | None, config: RunConfig, tokenizer: Tokenizer
) -> None:
    distributed.join()
    benchmarks = Benchmarks(config, tokenizer, args.confirm_run_unsafe_code)

    from ..inference.model import Model
    from ..inference.weights import serve
    from ..runtime.compile_cache import use_user_compile_cache

    use_user_compile_cache()
    with clean_stdout():
        scores = benchmarks.run(Model(*serve(info, config), tokenizer))
    if hosts.is_leader():
        print(json.dumps({"tasks": scores, "step": info and info.step}) if args.json else _table(scores))


def _table(scores: Scores) -> Table:
    def cell(value: float | None) -> str:
        return "" if value is None else f"{value:{'.4f' if abs(value) < 1e6 else '.4g'}}"

    rows = []
    for task, found in scores.items():
        errors = {name.replace("_stderr", ""): value for name, value in found.items() if "_stderr" in name}
        rows += [[task, x, cell(found[x]), cell(errors.get(x))] for x in found if "_stderr" not in x]
    return Table(["task", "metric", "value", "standard error"], rows)
