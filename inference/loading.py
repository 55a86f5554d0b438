"""From a model's name to text. All is checked before JAX is imported."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..common.process import library_call
from ..runtime import distributed
from .requests import Reader, Sampling
from .source import open_model

if TYPE_CHECKING:
    from .model import Model


class Unloaded:
    """It can check prompts already."""

    def __init__(
        self, model: str | os.PathLike[str], overrides: Sequence[str] = (), ema: bool = False
    ) -> None:
        self._info, self.config, self.tokenizer = open_model(os.fspath(model), overrides, ema)
        self.reader = Reader(self.config, self.tokenizer)

    def load(self) -> "Model":
        distributed.join()
        from ..runtime.compile_cache import use_user_compile_cache
        from .model import Model
        from .weights import serve

        use_user_compile_cache()
        return Model(*serve(self._info, self.config), self.tokenizer)


@library_call()
def load(model: str | os.PathLike[str], overrides: Sequence[str] = (), *, ema: bool = False) -> "Model":
    """`model` is a run, `RUN/checkpoints/STEP`, or a Hugging Face folder or name. `ema` takes a run's average."""
    return Unloaded(model, overrides, ema).load()


@library_call()
def sample(
    model: str | os.PathLike[str],
    prompt: str = "",
    *,
    chat: bool = False,
    max_tokens: int = 200,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    overrides: Sequence[str] = (),
) -> str:
    """The continuation of one prompt. For more of them, `load` the model once."""
    sampling, unloaded = (
        Sampling(max_tokens, temperature, top_k, top_p, seed=seed),
        Unloaded(model, overrides),
    )
    prompts = unloaded.reader.prompts([prompt], chat)
    return unloaded.load().complete(prompts, sampling)[0].text
