"""Whether a candidate's test rollouts prove it better than a rival's."""

from dataclasses import dataclass

from etude.config.settings import GateSettings
from etude.evaluate.bounds import lower_bound, values_needed
from etude.evaluate.guards import Evaluation, GuardCheck, check_guards
from etude.evaluate.intervals import estimate_mean
from etude.evaluate.scores import pair, rewards_seen

FALSE_PROMOTIONS = 0.05


def alpha_at(try_number: int) -> float:
    """These add up to `FALSE_PROMOTIONS` over any number of tries."""
    return FALSE_PROMOTIONS / (try_number * (try_number + 1))


@dataclass(frozen=True)
class Trial:
    rival: str
    gain: float
    lower_bound: float  # at this try's level
    margin: float
    guards: list[GuardCheck]
    tasks_to_settle: int | None  # fresh ones; None if it is settled, or if no number would do
    is_worse: bool  # even the top of the 95% interval is not above the margin

    @property
    def breaches(self) -> list[str]:
        return [guard.breach for guard in self.guards if guard.breach]

    @property
    def passed(self) -> bool:
        return self.lower_bound > self.margin and not self.breaches


def try_against(
    rival: Evaluation,
    candidate: Evaluation,
    gate: GateSettings,
    try_number: int,
    failure_reward: float,
    split_by: str | None,
) -> Trial:
    gains = pair(rival.rollouts, candidate.rollouts, failure_reward, split_by).gains
    seen = [*gate.reward_range, *rewards_seen(rival.rollouts + candidate.rollouts, failure_reward)]
    worst = min(seen) - max(seen)
    gain, bound = estimate_mean(gains), lower_bound(gains, worst, alpha_at(try_number))
    is_worse = gain.high <= gate.margin
    is_open = bound <= gate.margin and not is_worse
    return Trial(
        rival=rival.name,
        gain=gain.mean,
        lower_bound=bound,
        margin=gate.margin,
        guards=check_guards(gate.guards, rival, candidate),
        tasks_to_settle=values_needed(gains, worst, gate.margin, alpha_at(1)) if is_open else None,
        is_worse=is_worse,
    )


def explain(trial: Trial, rival: str, try_number: int) -> str:
    """`rival` is what to call it."""
    confidence = f"{100 * (1 - alpha_at(try_number)):.6g}"
    bound = (
        f"at try {try_number} on these test tasks its gain over {rival} is at least "
        f"{trial.lower_bound:+.3f} with {confidence[:6]}% confidence"
    )
    guards = f"a guard failed: {'; '.join(trial.breaches)}"
    if trial.lower_bound > trial.margin:
        ending = f"but {guards}" if trial.breaches else "and every guard holds"
        return f"{bound}, which is above the margin of {trial.margin:g}, {ending}."
    reason = f"{bound}, which is not above the margin of {trial.margin:g}"
    return f"{reason}{f', and {guards}' * bool(trial.breaches)}. {_what_would_settle(trial)}"


def _what_would_settle(trial: Trial) -> str:
    if trial.is_worse:
        return "These tasks settle it: it is not better by the margin."
    if trial.tasks_to_settle is None:
        return "The gain equals the margin, so no number of tasks is likely to settle it."
    if trial.gain > trial.margin:
        return (
            f"If the gain is real, about {trial.tasks_to_settle} fresh test tasks would prove it."
        )
    return f"It looks no better, which about {trial.tasks_to_settle} fresh test tasks would settle."
