"""Whether a mesh can divide a model and its batch."""

from .data import DataConfig
from .errors import InputError
from .mesh import MeshConfig
from .model import ModelConfig
from .step import StepConfig


def check_fit(mesh: MeshConfig, model: ModelConfig, data: DataConfig, step: StepConfig) -> None:
    parts = mesh.batch_shards * step.microbatches
    if extra := data.batch_size % parts:
        raise InputError(
            f"data.batch_size={data.batch_size} does not split into {parts} equal parts (mesh={mesh} makes "
            f"{mesh.batch_shards} shards, times step.microbatches={step.microbatches}). "
            f"Use a multiple of {parts}, such as {data.batch_size - extra + parts}, or change the mesh."
        )
    if model.heads % mesh.tensor:
        raise InputError(
            f"mesh.tensor={mesh.tensor} does not divide model.heads={model.heads}. Use a divisor."
        )
