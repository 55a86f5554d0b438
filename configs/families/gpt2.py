from typing import Any, Self

from ..model import Hub, ModelConfig
from ..model.layers import Projections
from ..section import Size


class GPT2Config(ModelConfig):
    """LayerNorm, learned positions, biases and GELU."""

    hub = Hub(
        "gpt2",
        ("GPT2LMHeadModel", "GPT2Model"),
        {
            "layers": "n_layer",
            "d_model": "n_embd",
            "heads": "n_head",
            "mlp_dim": "n_inner",
            "vocab_size": "vocab_size",
            "tie_embeddings": "tie_word_embeddings",
            "norm_eps": "layer_norm_epsilon",
            "max_positions": "n_positions",
        },
        {"n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50_257, "n_positions": 1024},
        {
            "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
            "scale_attn_weights": (True,),
        },
        {
            "num_hidden_layers": "n_layer",
            "hidden_size": "n_embd",
            "num_attention_heads": "n_head",
            "max_position_embeddings": "n_positions",
        },
    )
    projections = Projections(
        "attn.c_attn", "attn.c_attn", "attn.c_attn", "attn.c_proj", up="mlp.c_fc", down="mlp.c_proj"
    )

    family: str = "gpt2"
    tie_embeddings: bool = True
    """Whether the head reuses the embedding."""
    max_positions: Size | None = None
    """Rows of the position table. Defaults to `data.seq_len`."""

    def to_hub(self) -> dict[str, Any]:
        return super().to_hub() | {"resid_pdrop": self.dropout, "embd_pdrop": self.dropout, "attn_pdrop": 0.0}

    def for_length(self, seq_len: int) -> Self:
        return self if self.max_positions else self.model_copy(update={"max_positions": seq_len})

    @property
    def longest_row(self) -> int:
        assert self.max_positions is not None, "for_length sets it"
        return self.max_positions

    @property
    def gated_mlp(self) -> bool:
        return False

    @property
    def outer_vectors(self) -> int:
        return (2 + self.longest_row) * self.d_model
