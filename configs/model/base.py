"""The shape that all families share."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import Field, model_validator

from ...common.plugins import is_plugin_name
from ..section import DERIVED, Fraction, Options, Positive, Section, Size, Text
from .groups import Group, group_layers, main_group
from .layers import Heads, LayerShape, Matrix, Part, Projections
from .lora import LoraConfig

# Matrix units like multiples of 128, and so does every usual `tensor` size.
VOCAB_MULTIPLE = 128
MOST_LAYERS = 10_000


HUB_SHAPE = {
    "layers": "num_hidden_layers",
    "d_model": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_dim": "intermediate_size",
}


def hub_shape(layers: int, d_model: int, heads: int, mlp_dim: int) -> dict[str, Any]:
    return dict(zip(HUB_SHAPE.values(), (layers, d_model, heads, mlp_dim), strict=True))


class Hub(NamedTuple):
    """How Transformers' `config.json` describes a family."""

    model_type: str
    architectures: tuple[str, ...]
    """An export has the first."""
    keys: dict[str, str]
    """From our keys to those of Transformers."""
    defaults: dict[str, Any]
    """What Transformers assumes for a key that the file lacks, where we would assume otherwise."""
    fixed: dict[str, tuple[Any, ...]]
    """Settings that have one implementation here, with the values that mean it."""
    aliases: Mapping[str, str] = {}
    """From other names that Transformers takes for a key to its own."""


class ModelConfig(Section):
    """The keys of every family."""

    hub: ClassVar[Hub]
    kept_elsewhere: ClassVar[tuple[str, ...]] = ()
    """Keys that are not in `config.json`."""
    causal: ClassVar[bool] = True
    projections: ClassVar[Projections] = Projections()

    family: str
    """Which architecture, or `module:Class` for [your own](extending.md). It decides which of the keys
    below exist. Defaults to `llama`."""
    base: Text | None = Field(default=None, exclude_if=lambda base: base is None)
    """The family that your own class subclasses. meshrun fills it in, so that a stored run opens without the class."""
    options: Options = Field(default={}, exclude_if=lambda options: not options)
    """For your own class to read."""
    init_from: Text | None = None
    """Weights to [start from](fine-tuning.md): a Hugging Face name or folder, a run, or `RUN/checkpoints/STEP`.
    Their shape and tokenizer replace those that the config extends."""
    lora: LoraConfig | None = None
    """Trains adapters in place of the weights: `model.lora.rank=16`."""
    layers: Annotated[Size, Field(le=MOST_LAYERS)] = 4
    """Transformer blocks."""
    d_model: Size = 256
    """Width of the residual stream."""
    heads: Size = 4
    """Query heads."""
    kv_heads: Size = DERIVED
    """Key-value heads, a divisor of `heads`. Defaults to `heads`."""
    head_dim: Size = DERIVED
    """Width of a head. Defaults to `d_model / heads`."""
    mlp_dim: Size = DERIVED
    """Hidden width of the MLP. Defaults to 3 x `d_model` if it is gated, else to 4 x."""
    vocab_size: Size | None = None
    """Tokens that the model knows. Defaults to the tokenizer's."""
    tie_embeddings: bool = False
    """Whether the head reuses the embedding."""
    dropout: Fraction = 0.0
    """Dropout on the embedding and on what each attention and MLP adds to the residual stream."""
    sliding_window: Size | None = None
    """How many tokens each one attends to, itself included; null for its whole document."""
    qk_norm: bool = False
    """Whether each head's queries and keys get an RMSNorm, which keeps attention's scores from growing."""
    attention_cap: Positive | None = None
    """Attention's scores are squashed to within this by tanh."""
    logit_cap: Positive | None = None
    """So are the final logits."""
    norm_eps: Positive = 1e-5
    """The epsilon of every norm."""
    init_std: Positive = 0.02
    """Standard deviation of initial weights. Those that write to the residual stream get
    `sqrt(2 x layers)` times less."""

    @model_validator(mode="after")
    def _derive(self) -> Self:
        if self.options and not is_plugin_name(self.family):
            raise ValueError(
                f"model.options is for your own class, and {self.family} reads none. Leave it out"
            )
        may_be_a_decoder = self.causal or (is_plugin_name(self.family) and not self.base)
        for key in ("qk_norm", "attention_cap", "logit_cap"):
            if getattr(self, key) and not may_be_a_decoder:
                raise ValueError(f"model.{key} is for decoders, and {self.family} is none. Leave it out")
        if self.head_dim is None and self.d_model % self.heads:
            raise ValueError(
                f"model.heads={self.heads} does not divide model.d_model={self.d_model}. "
                "Change one of them, or set model.head_dim"
            )
        self._default("head_dim", lambda: self.d_model // self.heads)
        self._default("kv_heads", lambda: self.heads)
        self._default("mlp_dim", lambda: (3 if self.gated_mlp else 4) * self.d_model)
        if self.heads % self.kv_heads:
            raise ValueError(
                f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}. "
                f"Use a divisor, such as {math.gcd(self.heads, self.kv_heads)}"
            )
        return self

    @property
    @abstractmethod
    def gated_mlp(self) -> bool: ...

    @property
    @abstractmethod
    def outer_vectors(self) -> int:
        """Parameters outside the blocks that no matmul uses: norms, biases, learned positions."""

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        """Takes what it reads out of `hf_config`. A ValueError names a setting that is not implemented."""
        if hf_config.get("is_causal") is False and cls.causal:
            raise ValueError("is_causal=False")
        keys = {key: hf_config.pop(name) for key, name in cls.hub.keys.items() if name in hf_config}
        for key in [key for key, value in keys.items() if value is None]:
            field = cls.model_fields[key]
            if field.annotation is bool:
                keys[key] = False
            elif field.default is DERIVED:  # Transformers writes null for a size that it derives.
                del keys[key]
        return keys | {"family": cls.model_fields["family"].default}

    def implied_in_hub(self) -> dict[str, Any]:
        """Keys that other tools add to `config.json`, with the values at which they say nothing new."""
        return {
            "is_decoder": self.causal,
            "is_causal": self.causal,
            "head_dim": self.head_dim,
            "attention_head_size": self.head_dim,
            "num_key_value_heads": self.kv_heads,
            "hidden_size": self.d_model,
            "embedding_size": self.d_model,
            "intermediate_size": self.mlp_dim,
            "layer_norm_eps": self.norm_eps,
            "tie_word_embeddings": self.tie_embeddings,
            "layer_types": self.layer_types,
            "interleaved_sliding_window": self.sliding_window,
        }

    def to_hub(self) -> dict[str, Any]:
        hub = self.hub
        hf_config = {"model_type": hub.model_type, "architectures": [hub.architectures[0]]}
        hf_config |= {name: values[0] for name, values in hub.fixed.items()}
        return hf_config | {name: getattr(self, key) for key, name in hub.keys.items()}

    def as_family(self) -> Self:
        """For a subclass of a family, the same keys of the family itself."""
        return (
            self.model_copy(update={"family": self.base, "base": None, "options": {}}) if self.base else self
        )

    def for_export(self, seq_len: int) -> dict[str, Any]:
        """The keys of the model that Transformers is told of."""
        return dict(self)

    def for_length(self, seq_len: int) -> Self:
        """This shape, fitted to rows of `seq_len` tokens."""
        return self

    @property
    def longest_row(self) -> int | None:
        return None

    @property
    def short_text(self) -> int | None:
        """A text that outgrows this length is computed otherwise, from its first token on."""
        return None

    @property
    def fixed_length(self) -> int | None:
        """Of every row, where the data has no say."""
        return None

    @property
    def tasks(self) -> tuple[str, ...]:
        """Those that suit it, the default first."""
        return "pretrain", "sft", "dpo", "grpo", "distill"

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Of each layer."""
        return (self.sliding_window,) * self.layers

    @property
    def layer_types(self) -> list[str]:
        return ["sliding_attention" if window else "full_attention" for window in self.windows]

    @property
    def table_weights(self) -> int:
        """Of the embedding and the head."""
        return (1 if self.tie_embeddings else 2) * self.vocab * self.d_model

    @property
    def outer_weights_used(self) -> float:
        """Those outside the blocks that a token is multiplied by."""
        return self.vocab * self.d_model

    @property
    def expert_count(self) -> int | None:
        return None

    @property
    def vocab(self) -> int:
        assert self.vocab_size is not None, "the tokenizer sets it before a model is built"
        return self.vocab_size

    @property
    def padded_vocab(self) -> int:
        return math.ceil(self.vocab / VOCAB_MULTIPLE) * VOCAB_MULTIPLE

    @property
    def residual_std(self) -> float:
        return self.init_std / math.sqrt(2 * self.layers)

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of each layer. Layers of one kind have weights of the same names and shapes."""
        return ("block",) * self.layers

    @property
    def groups(self) -> tuple[Group, ...]:
        return group_layers(self.kinds)

    @property
    def main_group(self) -> Group:
        return main_group(self.groups)

    def place_of(self, layer: int) -> tuple[str, int]:
        """The run that stacks its weights, and its place there."""
        run = next(run for group in self.groups for run in group.runs if layer in run.layers)
        return run.name, run.layers.index(layer)

    @property
    def layer_shapes(self) -> list[LayerShape]:
        layers = list(zip(self.kinds, self.windows, strict=True))
        shapes = {layer: self.layer_shape(*layer) for layer in set(layers)}
        return [shapes[layer] for layer in layers]

    @property
    def attention_shapes(self) -> list[Heads]:
        """The distinct ones."""
        return [*dict.fromkeys(each.mixing for each in self.layer_shapes if isinstance(each.mixing, Heads))]

    def layer_shape(self, kind: str, window: int | None) -> LayerShape:
        """Here with biases and LayerNorms everywhere."""
        attention = self.attention_part(qkv_bias=True, out_bias=True) + Part(vectors=2 * self.d_model)
        mlp = self.mlp_part(self.mlp_dim, bias=True) + Part(vectors=2 * self.d_model)
        return LayerShape(attention, mlp, self.attention_heads(window))

    def attention_heads(self, window: int | None) -> Heads:
        return Heads(self.heads, self.kv_heads, self.head_dim, self.head_dim, window, self.attention_cap)

    def attention_part(self, qkv_bias: bool, out_bias: bool) -> Part:
        names, width = self.projections, self.d_model
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        matrices = (
            Matrix(names.query, width, queries),
            Matrix(names.key, width, keys),
            Matrix(names.value, width, keys),
            Matrix(names.out, queries, width),
        )
        biases = (queries + 2 * keys if qkv_bias else 0) + (width if out_bias else 0)
        return Part(matrices, biases + (self.qk_norm_scales if self.qk_norm else 0))

    @property
    def qk_norm_scales(self) -> int:
        return 2 * self.head_dim

    def mlp_part(self, hidden: int, bias: bool = False, names: Projections | None = None) -> Part:
        names = names or self.projections
        widenings = [names.gate, names.up] if self.gated_mlp else [names.up]
        matrices = (
            *(Matrix(name, self.d_model, hidden) for name in widenings),
            Matrix(names.down, hidden, self.d_model),
        )
        return Part(matrices, sum(matrix.outputs for matrix in matrices) if bias else 0)
