"""Every setting, with its type, range and default. docs/configuration.md explains them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from etude.schema.sampling import Decoding

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
TopP = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
FieldKind = Literal["text", "number", "any"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, values: Any) -> Any:
        # YAML reads `yes` as true, which would otherwise pass as the number 1.
        for key, value in values.items() if isinstance(values, dict) else ():
            field = cls.model_fields.get(key)
            if isinstance(value, bool) and field and field.annotation is not bool:
                raise ValueError(f"'{key}' cannot be true or false (in YAML, yes, no, on or off)")
        return values


class TaskSettings(Section):
    agent: str
    generator: str | None = None
    reads: dict[str, FieldKind] = {}
    deps: list[str] = []
    failure_reward: float = 0.0
    max_error_rate: Fraction = 0.1


class DataSettings(Section):
    path: str | None = None
    name: str | None = None
    split: str | None = None
    revision: str | None = None
    fields: dict[str, str] = {}
    seed: int = 0
    generated_tasks: Count = 2000


class LoraSettings(Section):
    rank: Count = 16
    alpha: Positive = 32
    targets: str | list[str] = "all-linear"


class ModelSettings(Section):
    path: str
    revision: str | None = None
    lora: LoraSettings | None = LoraSettings()
    max_model_len: Annotated[int, Field(ge=2)] = 4096
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"

    @model_validator(mode="after")
    def _keep_full_weights_precise(self) -> "ModelSettings":
        if self.lora is None and self.dtype == "bfloat16":
            raise ValueError("bfloat16 rounds small updates away; use float32 with `lora: null`")
        return self


class AlgorithmSettings(Section):
    name: Literal["grpo"] = "grpo"
    clip_low: Fraction = 0.2
    clip_high: NonNegative = 0.3
    kl: NonNegative = 0.0
    entropy: NonNegative = 0.0


class SamplerSettings(Section):
    name: Literal["embedded"] = "embedded"
    cache_mb: Positive = 1024
    batch_tokens: Count = 1024


class TrainerSettings(Section):
    name: Literal["embedded"] = "embedded"
    batch_tokens: Count = 1024
    save_seconds: NonNegative = 10


class RunnerSettings(Section):
    name: Literal["local"] = "local"
    concurrency: Count = 256
    timeout_seconds: Positive = 1800
    max_attempts: Count = 3


class DecodingSettings(Section):
    temperature: NonNegative
    top_p: TopP = 1.0
    max_tokens: Count = 256

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.temperature, self.top_p, self.max_tokens)


class CollectSettings(DecodingSettings):
    tasks: Count = 32
    group_size: Annotated[int, Field(ge=2)] = 8
    temperature: Positive = 1.0


class EvaluateSettings(DecodingSettings):
    val_tasks: Count = 100
    test_tasks: Annotated[int, Field(ge=2)] = 200
    samples: Count = 1
    temperature: NonNegative = 0.0


class TrainSettings(Section):
    lr: Positive = 3.0e-4
    epochs: Count = 1
    minibatches: Count = 8
    online_steps: Count = 1
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive = 1.0


class TrackingSettings(Section):
    uri: str | None = None
    experiment: Annotated[str, Field(min_length=1)] = "etude"


class VersionSettings(Section):
    """The sections that a line under `versions` may override."""

    algorithm: AlgorithmSettings = AlgorithmSettings()
    sampler: SamplerSettings = SamplerSettings()
    trainer: TrainerSettings = TrainerSettings()
    runners: RunnerSettings = RunnerSettings()
    collect: CollectSettings = CollectSettings()
    train: TrainSettings = TrainSettings()


class Settings(VersionSettings):
    seed: int = 0
    task: TaskSettings
    model: ModelSettings
    start: str = "base"
    data: DataSettings = DataSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    tracking: TrackingSettings = TrackingSettings()
