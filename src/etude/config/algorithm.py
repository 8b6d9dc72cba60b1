"""The `algorithm` section. docs/algorithms.md explains each algorithm's keys."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from etude.config.section import Count, Fraction, NonNegative, Positive, Section
from etude.schema.errors import suggest

EXPERT = "expert"  # as the teacher: the agent itself, which knows the right replies
ESTIMATORS = ("grpo", "grpo_no_std", "rloo")

_POLICY_GRADIENT = ("clip_low", "clip_high", "kl", "entropy", "importance_cap", "weighting", "loss")
_RESAMPLING = ("groups_with_signal", "max_draws")
_REPLACED_BY_LOSS = {"clip_low", "clip_high", "entropy", "min_probability"}
_EXAMPLES = ("file", "batch_size", "teacher")
_PROMPT_SEARCH = ("beam", "branch", "rounds", "critique_rollouts", "max_calls", "held_out_tasks")
TIP_KEYS = ("tips_share", "memory_size", "embedder", "min_similarity", "tips_shown")
_EXPLORATION = (*TIP_KEYS, "off_policy_share", "novelty_weight", "min_probability")
_KEYS = {
    "grpo": (*_POLICY_GRADIENT, *_RESAMPLING, "advantage"),
    "gigpo": (*_POLICY_GRADIENT, "advantage", "step_weight", "step_discount"),
    "empo2": (*_POLICY_GRADIENT, *_EXPLORATION, "advantage"),
    "ppo": (*_POLICY_GRADIENT, "gamma", "gae_lambda", "value_weight", "value_clip", "value_lr"),
    "sft": (*_EXAMPLES, "top_fraction", "min_reward", "weighting", "loss"),
    "dpo": (*_EXAMPLES, *_RESAMPLING, "beta"),
    "apo": (*_PROMPT_SEARCH, "resource", "critic", "editor", "reply_tokens"),
    "custom": ("function", "options", "held_out_tasks"),
}


class AlgorithmSettings(Section):
    name: Literal["grpo", "gigpo", "empo2", "ppo", "sft", "dpo", "apo", "custom", "baseline"] = (
        "grpo"
    )
    # Policy gradients.
    advantage: str = "grpo"
    loss: str | None = None
    weighting: Literal["token", "call", "rollout"] = "token"
    clip_low: Fraction = 0.2
    clip_high: NonNegative = 0.3
    kl: NonNegative = 0.0
    entropy: NonNegative = 0.0
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    groups_with_signal: Count | None = None
    max_draws: Count = 4
    # GiGPO.
    step_weight: NonNegative = 1.0
    step_discount: Fraction = 0.95
    # EMPO².
    tips_share: Fraction = 0.25
    off_policy_share: Fraction = 2 / 3
    memory_size: Count = 1000
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"
    min_similarity: Annotated[float, Field(ge=-1, lt=1)] = 0.5
    tips_shown: Count = 10
    min_probability: Annotated[float, Field(ge=0, lt=1)] = 0.001
    novelty_weight: NonNegative = 0.01
    # PPO.
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 0.95
    value_weight: Positive = 0.1
    value_clip: Positive = 0.2
    value_lr: Positive = 5.0e-3
    # SFT and DPO.
    file: str | None = None
    batch_size: Count = 8
    teacher: str | None = None
    top_fraction: Annotated[float, Field(gt=0, le=1)] = 0.5
    min_reward: float | None = None
    beta: Positive = 0.1
    # APO, and the user's own.
    resource: str | None = None
    critic: str | None = None
    editor: str | None = None
    beam: Count = 4
    branch: Count = 4
    rounds: Count = 3
    critique_rollouts: Count = 4
    held_out_tasks: Count = 16
    max_calls: Count = 2000
    reply_tokens: Count = 1024
    function: str | None = None
    options: dict[str, Any] = {}

    @property
    def trains_weights(self) -> bool:
        return self.is_policy_gradient or self.name in ("sft", "dpo")

    @property
    def is_policy_gradient(self) -> bool:
        return self.compares_rollouts or self.name == "ppo"

    @property
    def compares_rollouts(self) -> bool:
        return self.name in ("grpo", "gigpo", "empo2")

    @property
    def searches(self) -> bool:
        """It asks for its own rollouts, and changes resources."""
        return self.name in ("apo", "custom")

    @property
    def samples_itself(self) -> bool:
        """It trains on the very ids that the model sampled."""
        return self.trains_weights and not (self.file or self.teacher)

    @property
    def needs_groups(self) -> bool:
        is_relative = self.compares_rollouts and self.advantage in ESTIMATORS
        return is_relative or (self.name == "dpo" and not self.file)

    def template_among(self, names: Collection[str]) -> str:
        return self.resource or (next(iter(names)) if len(names) == 1 else "prompt")

    def only(self, *keys: str) -> Self:
        """With the rest at their defaults, so that editing them does not rerun a stage."""
        return type(self)(**self.model_dump(include={"name", *keys}))

    @field_validator("advantage")
    @classmethod
    def _check_advantage(cls, name: str) -> str:
        if name not in ESTIMATORS and ":" not in name and not name.startswith("<"):
            raise ValueError(f"{suggest(name, ESTIMATORS)} Or name a function, as file.py:name")
        return name

    @model_validator(mode="after")
    def _refuse_keys_with_no_effect(self) -> Self:
        fields = type(self).model_fields
        given = {key for key in fields if getattr(self, key) != fields[key].default} - {"name"}
        for key in sorted(given - {*_KEYS.get(self.name, fields)}):
            owners = " and ".join(name for name, keys in _KEYS.items() if key in keys)
            raise ValueError(f"`{key}` is for {owners}, and has no effect on {self.name}")
        for key in sorted(given & _REPLACED_BY_LOSS) if self.loss else ():
            raise ValueError(f"`{key}` is part of the loss that `loss` replaces")
        if self.name == "gigpo" and self.advantage not in ESTIMATORS:
            raise ValueError(f"gigpo's `advantage` is one of {', '.join(ESTIMATORS)}")
        if "max_draws" in given and not self.groups_with_signal:
            raise ValueError("`max_draws` needs `groups_with_signal`")
        if "batch_size" in given and not self.file:
            raise ValueError("`batch_size` is for a `file`. For rollouts, set train.minibatches")
        for key in sorted(given & {"teacher", "top_fraction", "min_reward", *_RESAMPLING}):
            if self.file:
                raise ValueError(f"`{key}` is about rollouts, and a `file` takes their place")
        if "top_fraction" in given and self.teacher == EXPERT:
            raise ValueError("all that an expert wins are imitated. For fewer, set `min_reward`")
        if {"top_fraction", "min_reward"} <= given:
            raise ValueError("give either `top_fraction` or `min_reward`")
        return self
