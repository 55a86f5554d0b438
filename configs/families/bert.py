from typing import Self

from ..model import HUB_SHAPE, Hub, hub_shape
from ..model.layers import Projections
from ..section import Positive, Size
from .classifier import ClassifierConfig


class BertConfig(ClassifierConfig):
    """An encoder with norms after each sum. With `labels` it classifies, and without it fills in masks."""

    hub = Hub(
        "bert",
        ("BertForMaskedLM", "BertForSequenceClassification", "BertForPreTraining", "BertModel"),
        HUB_SHAPE
        | {
            "vocab_size": "vocab_size",
            "norm_eps": "layer_norm_eps",
            "max_positions": "max_position_embeddings",
            "token_types": "type_vocab_size",
        },
        hub_shape(12, 768, 12, 3072) | {"vocab_size": 30_522, "max_position_embeddings": 512},
        {
            "hidden_act": ("gelu", "gelu_python"),
            "position_embedding_type": ("absolute",),
            "tie_word_embeddings": (True,),
        },
    )
    projections = Projections(
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        up="intermediate.dense",
        down="output.dense",
    )

    family: str = "bert"
    tie_embeddings: bool = True
    """The head always reuses the embedding."""
    norm_eps: Positive = 1e-12
    """The epsilon of every norm."""
    max_positions: Size | None = None
    """Rows of the position table. Defaults to `data.seq_len`."""
    token_types: Size = 2
    """Rows of the table of token types. Only the first is used."""

    def for_length(self, seq_len: int) -> Self:
        return self if self.max_positions else self.model_copy(update={"max_positions": seq_len})

    @property
    def longest_row(self) -> int:
        assert self.max_positions is not None, "for_length sets it"
        return self.max_positions

    @property
    def tasks(self) -> tuple[str, ...]:
        return ("classify", "mlm") if self.labels else ("mlm", "classify")

    @property
    def outer_vectors(self) -> int:
        head = self.d_model + len(self.labels) if self.labels else 3 * self.d_model + self.vocab
        return (2 + self.longest_row + self.token_types) * self.d_model + head

    @property
    def table_weights(self) -> int:
        return (self.vocab + self.d_model + len(self.labels)) * self.d_model

    @property
    def outer_weights_used(self) -> float:
        return 0 if self.labels else self.table_weights
