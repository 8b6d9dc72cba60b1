"""The settings under `gate`."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from etude.config.section import Limit, NonNegative, Positive, Section

_LIMITS = ("min", "max", "max_rise", "max_drop", "max_ratio")


class GuardSettings(Section):
    min: float | None = None
    max: float | None = None
    max_rise: NonNegative | None = None
    max_drop: NonNegative | None = None
    max_ratio: Positive | None = None
    slack: NonNegative = 0  # what `max_ratio` allows on top, in the metric's own unit
    judge_by: Literal["mean", "worst_case", "best_case"] = "mean"  # or an end of its interval

    @property
    def limits(self) -> dict[str, float]:
        return {key: limit for key in _LIMITS if (limit := getattr(self, key)) is not None}

    @property
    def is_relative(self) -> bool:
        return (self.max_rise, self.max_drop, self.max_ratio) != (None, None, None)

    @model_validator(mode="after")
    def _have_a_limit(self) -> Self:
        if not self.limits:
            raise ValueError(f"give one of {', '.join(_LIMITS)}; or null for none")
        if self.slack and self.max_ratio is None:
            raise ValueError("slack is added to what max_ratio allows, so give that too")
        return self


class CanarySettings(Section):
    share: Annotated[float, Field(gt=0, le=0.5)] = 0.1  # of the users, at first
    days: Positive = 7  # after which a canary with no verdict is withdrawn
    wait_hours: NonNegative | None = None  # for feedback; None takes traffic.wait_hours


_DEFAULT_GUARDS = {
    "error_rate": {"max_rise": 0.05},
    "length": {"max_ratio": 3},
    "tokens": {"max_ratio": 5, "slack": 2000},  # which leaves room for a rewritten prompt
    # The two sides run one after the other, and a shared machine may slow down in between.
    "latency": {"max_ratio": 5, "slack": 10, "judge_by": "best_case"},
}


class GateSettings(Section):
    margin: NonNegative = 0.0
    risk: Annotated[float, Field(gt=0, le=0.5)] = 0.05  # of promoting a version that is no better,
    period_days: Annotated[float, Field(ge=1)] = 30  # at first, and again in so many days
    reward_range: tuple[float, float] = (0.0, 1.0)
    guards: dict[str, GuardSettings | None] = Field({}, validate_default=True)
    no_veto: list[str] = []
    stop_early: bool = True
    promote: Literal["auto", "manual"] = "auto"
    canary: Limit[CanarySettings | None] = None
    on_promote: Limit[Annotated[str, Field(pattern=r"\S")] | None] = None
    webhook: Limit[str | None] = None  # may stay `${oc.env:NAME}`, as many such URLs are secrets

    @property
    def nightly_risk(self) -> float:
        """One day's even share of `risk`."""
        return self.risk / self.period_days

    @property
    def guards_across_machines(self) -> dict[str, GuardSettings | None]:
        """The guards against a rival that ran elsewhere, whose speed no default can judge."""
        default = GuardSettings.model_validate(_DEFAULT_GUARDS["latency"])
        return {k: guard for k, guard in self.guards.items() if (k, guard) != ("latency", default)}

    @field_validator("guards", mode="before")
    @classmethod
    def _add_default_guards(cls, guards: object) -> object:
        return _DEFAULT_GUARDS | guards if isinstance(guards, dict) else guards

    @field_validator("reward_range")
    @classmethod
    def _check_range(cls, ends: tuple[float, float]) -> tuple[float, float]:
        if ends[0] >= ends[1]:
            raise ValueError("write the lowest reward that a task can have, and then the highest")
        return ends
