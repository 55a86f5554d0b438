"""The whole config, and the checks that span its sections."""

import math
from typing import Any, Self

import yaml
from pydantic import Field, SerializeAsAny, field_validator, model_validator

from ..common.errors import InputError
from ..common.plugins import is_plugin_name
from .data import SYNTHETIC, DataConfig
from .families import LlamaConfig, family_of
from .fit import Workload
from .mesh import REST, AutoMesh, MeshConfig
from .model import ModelConfig
from .optimizer import OptimizerConfig
from .run import MOST_STEPS, CheckpointConfig, EvalConfig, LogConfig, RecoveryConfig, RunSection
from .section import Section
from .step import StepConfig
from .task import TASK_NAMES, TaskConfig


class RunConfig(Section):
    """Everything that decides a run. Make one with `load_config`."""

    run: RunSection = Field(default_factory=RunSection)
    model: SerializeAsAny[ModelConfig] = Field(default_factory=LlamaConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    task: TaskConfig = Field(default_factory=TaskConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    step: StepConfig = Field(default_factory=StepConfig)
    mesh: SerializeAsAny[MeshConfig] = Field(default_factory=MeshConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    recovery: RecoveryConfig = Field(default_factory=RecoveryConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    log: LogConfig = Field(default_factory=LogConfig)

    @field_validator("model", mode="before")
    @classmethod
    def _pick_family(cls, model: Any) -> Any:
        if not isinstance(model, dict):
            return model
        return family_of(model).model_validate(model)

    @field_validator("mesh", mode="before")
    @classmethod
    def _auto(cls, mesh: Any) -> Any:
        return AutoMesh() if mesh == "auto" else mesh

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        self._fit_task()
        if length := self.model.fixed_length:
            object.__setattr__(self, "data", self.data.model_copy(update={"seq_len": length}))
        object.__setattr__(self, "model", self.model.for_length(self.data.seq_len))
        if self.data.seq_len > (self.model.longest_row or self.data.seq_len):
            raise ValueError(
                f"data.seq_len={self.data.seq_len} is more than the model's {self.model.longest_row} "
                "positions. Shorten the rows or raise model.max_positions"
            )
        self._fit_samples()
        if self.model.lora and not is_plugin_name(self.model.family):
            self.model.lora.check_targets(self.model.layer_shapes)
        self.workload.check(self.mesh)
        self._fit_length()
        return self

    def _fit_samples(self) -> None:
        task, data = self.task, self.data
        if task.on_policy and not self.model.causal:
            raise ValueError(
                f"task.name={task.name} samples from the model, which model.family={self.model.family} cannot do. "
                "Use a decoder's family, or subclass one"
            )
        for size in data.batch_schedule.values() if task.on_policy else ():
            if extra := size % task.samples:
                raise ValueError(
                    f"data.batch_size={size} counts completions, task.samples={task.samples} for each prompt. "
                    f"Use a multiple of that, such as {size - extra + task.samples}"
                )
        if task.on_policy and not 0 < self.completion_tokens < data.seq_len:
            raise ValueError(
                f"task.max_tokens={self.completion_tokens} leaves no room for a prompt in data.seq_len={data.seq_len}. "
                "Raise data.seq_len to hold both"
            )

    @property
    def completion_tokens(self) -> int:
        return self.task.max_tokens or self.data.seq_len // 2

    @property
    def stored_data(self) -> DataConfig:
        """`data`, with the number of stored rows that a step reads as its batch size."""
        return self.data.in_groups_of(self.task.samples) if self.task.on_policy else self.data

    @property
    def eval_tokens(self) -> int | None:
        """The most of each set. `eval.batches` are like the first step's, so that a branch evaluates the same."""
        in_batches = (self.eval.batches or 0) * self.stored_data.stretches()[0].tokens_per_step
        return min(filter(None, (self.eval.tokens, in_batches)), default=None)

    def _fit_length(self) -> None:
        """Epochs need the data, so they leave `run.steps` null until that is opened."""
        run, sources = self.run, self.data.train_sources
        if run.epochs and any(each.path == SYNTHETIC and any(each.weight.values()) for each in sources):
            raise ValueError(
                f"{run.length} cannot be counted, as `{SYNTHETIC}` in data.train has no end. "
                "Set run.steps or run.tokens instead"
            )
        if run.tokens and not run.steps and (steps := self.data.steps_for(run.tokens)) <= MOST_STEPS:
            object.__setattr__(self, "run", run.model_copy(update={"steps": steps}))

    def _fit_task(self) -> None:
        name, tasks = self.task.name or self.model.tasks[0], self.model.tasks
        if name in TASK_NAMES and name not in tasks:
            raise ValueError(
                f"model.family={self.model.family} cannot do task.name={name}. Use {' or '.join(tasks)}"
            )
        object.__setattr__(self, "task", self.task.model_copy(update={"name": name}))
        if name == "mlm":
            object.__setattr__(self, "model", self.model.model_copy(update={"labels": ()}))

    @property
    def workload(self) -> Workload:
        return Workload(self.model, self.data, self.step)

    def sized(self) -> Self:
        """With a vocabulary, for what opens no data and no tokenizer."""
        if self.model.vocab_size is None and self.data.tokenizer != "bytes":
            raise InputError("This command opens no tokenizer. State its size, as in model.vocab_size=32000.")
        return self.with_keys("model", vocab_size=self.model.vocab_size or 256)

    def mesh_on(self, devices: int) -> MeshConfig:
        """The mesh on so many devices, checked against the model and the batch. `auto` gives the plainest."""
        mesh = self.mesh.filled(devices)
        if isinstance(mesh, AutoMesh):
            mesh = MeshConfig(fsdp=devices)
            mesh = (self.workload.obstacle(mesh) and self.workload.nearest(mesh)) or mesh
        self.workload.check(mesh)
        return mesh

    def check_hosts(self, hosts: int) -> None:
        """What can be said of the mesh while the number of devices on a host is unknown."""
        stated = self.mesh.stated_devices
        self.mesh_on(
            math.lcm(stated, hosts) if REST in dict(self.mesh).values() or stated % hosts else stated
        )

    def works_on(self, hosts: int, devices: int | None) -> bool:
        stated, elastic = self.mesh.stated_devices, REST in dict(self.mesh).values()
        devices = devices or math.lcm(stated, hosts)
        if isinstance(self.mesh, AutoMesh):
            return any(self.workload.meshes(devices))
        divides = devices % stated == 0 if elastic else devices == stated
        return divides and not self.workload.obstacle(self.mesh.filled(devices))

    def with_keys(self, section: str, **values: Any) -> Self:
        """A copy with values that are already known to be valid."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def to_keys(self) -> dict[str, Any]:
        sections = {name: keys for name, keys in self.to_dict().items() if isinstance(keys, dict)}
        return {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_dict(), sort_keys=False, allow_unicode=True)
