"""Each stage's own settings file: all that its result depends on, and nothing else."""

from typing import Any

from pydantic import Field

from etude.config.algorithm import AlgorithmSettings
from etude.config.plan_file import Plan as Plan
from etude.config.settings import (
    AuxiliarySettings,
    CollectSettings,
    DataSettings,
    DecodingSettings,
    GateSettings,
    ModelSettings,
    PathsSettings,
    RunnerSettings,
    SamplerSettings,
    TaskSettings,
    TrackingSettings,
    TrainerSettings,
    TrainSettings,
)
from etude.schema.design import SamplingDesign
from etude.schema.resources import PromptTemplate


class TasksPlan(Plan):
    task: TaskSettings
    data: DataSettings
    val_tasks: int
    test_tasks: int
    slices: list[str] = Field(default_factory=list)
    start: str | None = None  # a checkpoint, whose training tasks are never held out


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
    sent: dict[str, list[DecodingSettings]] = Field(default_factory=dict)  # to each endpoint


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
    design: SamplingDesign = SamplingDesign()
    stopped: str | None = None  # why some versions are left out


class TrackPlan(Plan):
    gate: GateSettings
    tracking: TrackingSettings
    paths: PathsSettings
    run_key: str
    run_name: str
    params: dict[str, str]
    version_params: dict[str, dict[str, str]]
