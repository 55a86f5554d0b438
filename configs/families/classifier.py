"""What models with labels share, and those among them that see images."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict

from ..model import ModelConfig
from ..section import Positive, Size, Text

_MOST_LABELS = 1 << 20


class ClassifierConfig(ModelConfig):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    causal = False

    labels: tuple[Text, ...] = ()
    """The classes' names, in order. Defaults to those in `data.train`, sorted."""

    @property
    def gated_mlp(self) -> bool:
        return False

    @classmethod
    def from_hub(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        classifies = any("Classification" in each for each in hf_config.get("architectures") or ())
        if classifies and (problem := hf_config.get("problem_type")) not in (
            None,
            "single_label_classification",
        ):
            raise ValueError(f"problem_type={problem!r}")
        count = hf_config.get("num_labels") or hf_config.get("_num_labels") or 2
        names = hf_config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(min(count, _MOST_LABELS))}
        labels = [names[n] for n in sorted(names, key=int)] if classifies else []
        return super().from_hub(hf_config) | {"labels": labels}

    def to_hub(self) -> dict[str, Any]:
        hf_config = super().to_hub() | {
            "hidden_dropout_prob": self.dropout,
            "attention_probs_dropout_prob": 0.0,
        }
        if self.labels:
            hf_config["architectures"] = [each for each in self.hub.architectures if "Classification" in each]
            hf_config["id2label"] = {str(number): name for number, name in enumerate(self.labels)}
            hf_config["label2id"] = {name: number for number, name in enumerate(self.labels)}
        return hf_config


class ImageConfig(ClassifierConfig):
    kept_elsewhere = ("image_mean", "image_std", "vocab_size")

    image_size: Size | None = None
    """Images are resized to a square of this side."""
    channels: Annotated[Literal[1, 3], BeforeValidator(int)] = 3
    """3 for colour, 1 for grey."""
    image_mean: tuple[float, ...] = (0.5,)
    """Taken off pixels, which run from 0 to 1: one number, or one for each channel."""
    image_std: tuple[Positive, ...] = (0.5,)
    """They are then divided by this."""
