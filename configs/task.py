import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, field_validator, model_serializer, model_validator

from ..common.plugins import check_choice, is_plugin_name
from .section import DERIVED, NonNegative, Options, Positive, Section, Size, Text

TASK_NAMES = ("pretrain", "sft", "dpo", "mlm", "classify", "grpo", "distill")
_SAMPLING = ("samples", "max_tokens", "temperature", "record_bytes")
_KEYS_OF = {
    "grpo": (
        *_SAMPLING,
        "rewards",
        "scale_rewards",
        "normalise",
        "ratio",
        "clip",
        "updates",
        "mask_truncated",
    ),
    "distill": (*_SAMPLING, "teacher", "learns_from", "divergence", "text_weight"),
}
_REWARD_KEYS = {"exact_match": "column", "number_match": "column", "regex": "pattern", "overlong": "tokens"}


class Reward(Section):
    """A [reward function](reinforcement-learning.md#rewards). Its name alone will do."""

    name: Text
    """`exact_match`, `number_match`, `regex`, `overlong`, or `module:function` for your own."""
    weight: float = 1.0
    """A completion's reward is the weighted sum over the functions."""
    column: Text | None = Field(default=None, exclude_if=lambda value: value is None)
    """For the two matches: the field with the right answer. Defaults to `answer`."""
    pattern: Text | None = Field(default=None, exclude_if=lambda value: value is None)
    """For `regex`: 1 if the completion has a match of this."""
    tokens: Size | None = Field(default=None, exclude_if=lambda value: value is None)
    """For `overlong`: the reward falls from 0 to -1 over the last so many of `task.max_tokens`."""

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_its_key(self) -> Self:
        own = _REWARD_KEYS.get(check_choice(self.name, _REWARD_KEYS))
        if own == "column":
            self._default("column", lambda: "answer")
        for key in dict.fromkeys(_REWARD_KEYS.values()):
            if (getattr(self, key) is None) == (key == own):
                raise ValueError(f"the reward {self.name} {'needs a' if key == own else 'takes no'} `{key}`")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(
                f"the pattern {self.pattern!r} is no regular expression ({error}). Correct it"
            ) from None
        return self


class TaskConfig(Section):
    """What the model learns. [Fine-tuning](fine-tuning.md) has each task's records."""

    name: Text = DERIVED
    """`pretrain`, `sft`, `dpo`, [`grpo`](reinforcement-learning.md), [`distill`](distillation.md), `mlm`,
    `classify`, or `module:Class` for your own. Defaults to `pretrain` for a decoder, to `classify` for a model
    with labels or images, and else to `mlm`."""
    beta: NonNegative = 0.1
    """How strongly the model is held to its reference. For `grpo` it is the weight of
    the KL divergence, and defaults to 0, which needs no reference."""
    mask_rate: Annotated[float, Field(gt=0, le=1)] = 0.15
    """For `mlm`: the share of tokens to predict."""
    z_loss: NonNegative = 0.0
    """For `pretrain`, `sft` and `mlm`: the weight of `logsumexp(logits)²` in the objective, such as 1e-4."""
    augment: tuple[Literal["flip", "shift"], ...] = ()
    """For images: mirror half of them, and move each by up to an eighth of its side."""
    options: Options = Field(default={})
    """For your own task to read."""
    samples: Size = DERIVED
    """Completions of each prompt; `data.batch_size` counts completions. Defaults to 8, or 1 for `distill`."""
    max_tokens: Size | None = None
    """Of a completion. With its prompt it must fit `data.seq_len`. Defaults to half of that."""
    temperature: Positive = 1.0
    """Divides the logits wherever they are used: in sampling, in the loss, and those of a reference or teacher."""
    record_bytes: Size | None = None
    """Room for a prompt's record, which rewards get, as JSON. Defaults to 4,096 and 8 for each of `data.seq_len`."""
    rewards: tuple[Reward, ...] = ()
    """For `grpo`: a list of [reward functions](#a-reward)."""
    scale_rewards: bool = True
    """Whether an advantage is divided by its group's standard deviation. Dr. GRPO does not."""
    normalise: Literal["tokens", "completions", "max_tokens"] = "tokens"
    """The loss is a mean over the step's tokens (DAPO), over each completion and then over them (the first
    GRPO), or over `max_tokens` for each completion (Dr. GRPO)."""
    ratio: Literal["token", "completion"] = "token"
    """Whose probability is compared with that of the model that sampled: each token's, or the geometric mean
    over its completion (GSPO)."""
    clip: tuple[NonNegative, NonNegative] = DERIVED
    """How far that ratio may fall and rise. Defaults to `[0.2, 0.2]`, or for `completion` to `[3e-4, 4e-4]`."""
    updates: Size = 1
    """Of the weights, on each step's completions. With 1 the ratio is 1, and nothing is clipped."""
    mask_truncated: bool = False
    """Whether a completion that reaches `max_tokens` is left out of the loss. Its reward still counts in its group."""
    teacher: Text | None = None
    """For `distill`: a run, `RUN/checkpoints/STEP`, or a Hugging Face folder or name, with the same tokenizer."""
    learns_from: Literal["text", "chats", "samples"] = "text"
    """Where student and teacher are compared: on `pretrain`'s records, on the replies in `sft`'s, or on the
    student's own completions of prompts."""
    divergence: Literal["forward", "reverse"] = DERIVED
    """KL(teacher, student), or KL(student, teacher). Defaults to `forward`, or on `samples` to `reverse`."""
    text_weight: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the loss that is the stored text's own cross-entropy."""

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        return check_choice(name, TASK_NAMES)

    @field_validator("rewards", mode="before")
    @classmethod
    def _one_or_more(cls, rewards: Any) -> Any:
        return [rewards] if isinstance(rewards, str | dict) else rewards

    @model_validator(mode="after")
    def _keys_suit_the_task(self) -> Self:
        name = self.name
        for task, keys in _KEYS_OF.items():
            for key in self.model_fields_set.intersection(keys) - {*self._keys}:
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(
                        f"task.{key} is not for this task. Leave it out, or set task.name={task}"
                    )
        if self.rewards and "beta" not in self.model_fields_set:
            object.__setattr__(self, "beta", 0.0)
        self._default("samples", lambda: 1 if self.teacher else 8)
        self._default("clip", lambda: (0.2, 0.2) if self.ratio == "token" else (3e-4, 4e-4))
        self._default("divergence", lambda: "reverse" if self.learns_from == "samples" else "forward")
        if self.z_loss and name in ("dpo", "classify", "grpo", "distill"):
            raise ValueError(f"task.z_loss is for pretrain, sft and mlm, not for {name}. Leave it out")
        if name == "dpo" and not self.beta:
            raise ValueError("task.beta=0 would leave DPO nothing to learn. Use one above 0, such as 0.1")
        if name == "grpo" and not self.rewards:
            raise ValueError("task.name=grpo needs task.rewards, such as [exact_match] or ['mine:score']")
        if name == "grpo" and self.samples < 2:
            raise ValueError(
                "GRPO compares a prompt's completions with each other. Set task.samples to 2 or more"
            )
        if name == "distill" and not self.teacher:
            raise ValueError("task.name=distill needs task.teacher: a run, or a Hugging Face folder or name")
        if self.text_weight and self.learns_from == "samples":
            raise ValueError(
                "task.text_weight needs stored text, and task.learns_from=samples has none. Leave it out"
            )
        return self

    @property
    def _keys(self) -> tuple[str, ...]:
        """Those that only some tasks have, and this one does. One's own has them with rewards or a teacher."""
        if is_plugin_name(self.name or ""):
            return (
                *(_KEYS_OF["grpo"] if self.rewards else ()),
                *(_KEYS_OF["distill"] if self.teacher else ()),
            )
        return _KEYS_OF.get(self.name, ())

    @property
    def on_policy(self) -> bool:
        """Whether the model trains on its own completions of prompts."""
        return bool(self.rewards) or self.learns_from == "samples"

    @property
    def reward_names(self) -> list[str]:
        """As they are logged: without the package, and for one that comes twice with its place in the list."""
        names = [each.name.rpartition(".")[2] for each in self.rewards]
        return [f"{name}#{n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]

    @model_serializer(mode="wrap")
    def _without_other_tasks_keys(self, dump: SerializerFunctionWrapHandler) -> Any:
        others = {key for keys in _KEYS_OF.values() for key in keys} - {*self._keys}
        return {key: value for key, value in dump(self).items() if key not in others}
