"""Each stage's own settings file: all that its result depends on, and nothing else."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field

from etude.config.algorithm import AlgorithmSettings
from etude.config.section import Section
from etude.config.settings import (
    AuxiliarySettings,
    CollectSettings,
    DataSettings,
    DecodingSettings,
    GateSettings,
    ModelSettings,
    RunnerSettings,
    SamplerSettings,
    TaskSettings,
    TrainerSettings,
    TrainSettings,
)
from etude.schema.files import read_json, write_json
from etude.schema.identity import digest
from etude.schema.resources import PromptTemplate

# Settings for how the work gets done. A stage reads them from a file that is no dependency, so
# that mending a timeout or a memory limit in the ninth version does not redo the first eight.
_CONNECTION = {"api_key", "max_retries", "timeout_seconds"}
LIMITS: dict[str, Any] = {
    "task": {"max_error_rate"},
    "sampler": set(SamplerSettings.model_fields) - {"name", "base_url", "model", "args"},
    "auxiliary_models": {"__all__": _CONNECTION},
    "trainer": set(TrainerSettings.model_fields) - {"name"},
    "train": {"max_logprob_gap"},
    "runners": True,
    "gate": {"on_promote", "webhook"},
}
_LIMITS: dict[str, Any] = LIMITS | {
    "later_rounds": LIMITS,
    "evaluation": LIMITS,
    "baseline": _CONNECTION,
    # Only tried, so that adding a version with a teacher does not make v0 again.
    "advisers": True,
    **dict.fromkeys(["endpoint", "embedded_sampler"], LIMITS["sampler"]),
    **{name: {"__all__": LIMITS["sampler"]} for name in ("training_endpoints", "vllm_servers")},
}


class Plan(Section):
    hashes: dict[str, str]  # of the code and data that the stage uses

    def write(self, path: Path) -> list[Path]:
        write_json(path, self.model_dump(exclude=_LIMITS))
        write_json(_full_file(path), self.model_dump())
        return [path, _full_file(path)]

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate(read_json(_full_file(path)))

    @property
    def key(self) -> str:
        return digest(self.model_dump(exclude=_LIMITS))


def _full_file(path: Path) -> Path:
    return path.with_suffix(".full.json")


class TasksPlan(Plan):
    task: TaskSettings
    data: DataSettings
    val_tasks: int
    test_tasks: int


class SetupPlan(Plan):
    seed: int
    model: ModelSettings
    start: str | None
    resources: dict[str, PromptTemplate]
    # Only what the run uses is tried.
    endpoint: SamplerSettings | None  # in place of the model
    embedded_sampler: SamplerSettings | None
    embedded_trainer: bool
    training_endpoints: list[SamplerSettings]
    vllm_servers: list[SamplerSettings]
    baseline: AuxiliarySettings | None
    advisers: dict[str, AuxiliarySettings]  # by the key that names them


class AgentPlan(Plan):
    """All that it takes to run the agent with a checkpoint."""

    seed: int
    task: TaskSettings
    model: ModelSettings
    sampler: SamplerSettings
    runners: RunnerSettings
    auxiliary_models: dict[str, AuxiliarySettings]


class CollectPlan(AgentPlan):
    parent: str
    collect: CollectSettings
    decoding: DecodingSettings
    algorithm: AlgorithmSettings  # only what decides the round's rollouts
    data: DataSettings | None  # with `algorithm.file`
    embedder: ModelSettings | None = None  # with EMPO²


class AdaptPlan(Plan):
    algorithm: AlgorithmSettings  # only what decides the round's samples


class TrainPlan(Plan):
    parent: str
    seed: int
    model: ModelSettings
    algorithm: AlgorithmSettings
    trainer: TrainerSettings
    runners: RunnerSettings
    train: TrainSettings
    sampled_by: str
    # For verl's own classes, under "model", "fsdp_config", "optim" and "ref_fsdp_config".
    verl_engine: dict[str, dict[str, Any]] = Field(default_factory=dict)
    later_rounds: CollectPlan | None


class EvaluatePlan(AgentPlan):
    decoding: DecodingSettings
    samples: int
    pass_reward: float
    split_by: str | None
    with_tips: bool = False


class ReportPlan(Plan):
    run: str  # names all that the versions and their scores follow from
    evaluation: EvaluatePlan
    parents: dict[str, str]
    baseline: AuxiliarySettings | None
    gate: GateSettings
    stopped: str | None = None  # why some versions are left out
