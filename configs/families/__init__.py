"""One shape description for each family. `models/` has a file of the same name."""

from ..model import ModelConfig
from .gpt2 import GPT2Config
from .llama import LlamaConfig
from .mixtral import MixtralConfig

FAMILIES: dict[str, type[ModelConfig]] = {"llama": LlamaConfig, "gpt2": GPT2Config, "mixtral": MixtralConfig}
