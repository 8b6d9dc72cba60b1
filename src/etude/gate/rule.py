"""Whether a candidate's test rollouts prove it better than a rival's."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from etude.config.settings import GateSettings
from etude.evaluation.scores import Evaluation, estimate_mean, pair
from etude.gate.bounds import lower_bound, values_needed
from etude.gate.guards import GuardCheck, check_guards
from etude.gate.slices import SliceCheck, check_slices
from etude.schema.design import SamplingDesign
from etude.schema.rewards import extremes

FALSE_PROMOTIONS = 0.05

_FALLS_NAMED = 3


def alpha_at(try_number: int) -> float:
    """These add up to `FALSE_PROMOTIONS` over any number of tries."""
    return FALSE_PROMOTIONS / (try_number * (try_number + 1))


@dataclass(frozen=True)
class Comparison:
    rival: str
    gain: float
    lower_bound: float  # at this try's level
    margin: float
    guards: list[GuardCheck]
    tasks_to_settle: int | None  # fresh ones; None if it is settled, or if no number would do
    is_worse: bool  # even the top of the 95% interval is not above the margin
    slices: list[SliceCheck] = field(default_factory=list)
    allowances: list[str] = field(default_factory=list)  # for what the test tasks cannot show

    @property
    def breaches(self) -> list[str]:
        return [guard.breach for guard in self.guards if guard.breach]

    @property
    def fallen(self) -> list[SliceCheck]:
        return [check for check in self.slices if check.has_fallen]

    @property
    def passed(self) -> bool:
        return self.lower_bound > self.margin and not self.breaches and not self.fallen


def try_against(
    rival: Evaluation,
    candidate: Evaluation,
    gate: GateSettings,
    try_number: int,
    failure_reward: float,
    design: SamplingDesign,
    earned: Sequence[float] = (),
) -> Comparison:
    """`earned` are rewards that the project has seen elsewhere, in training too."""
    paired = pair(rival.rollouts, candidate.rollouts, failure_reward, earned)
    earned = extremes(rival.rollouts + candidate.rollouts, earned)
    allowed = [*_range_to_allow(gate.reward_range, earned), failure_reward]
    allowed += [*paired.before.values(), *paired.after.values()]
    cut_off = {
        name: 0.0 for name, gain in paired.gains.items() if gain > 0 and name in rival.cut_off
    }
    worst, gains = min(allowed) - max(allowed), design.clusters(paired.gains | cut_off)
    lost, largest = design.untested_share, max(design.largest_family, *map(len, gains))
    bound = (1 - lost) * lower_bound(gains, worst, alpha_at(try_number), largest) + lost * worst
    gain, to_clear = estimate_mean(gains), (gate.margin - lost * worst) / (1 - lost)
    is_worse = gain.high <= gate.margin and not cut_off
    is_open = bound <= gate.margin and not is_worse and not gate.margin < gain.mean < to_clear
    needed = values_needed(gains, worst, to_clear, alpha_at(1), largest) if is_open else None
    return Comparison(
        rival=rival.name,
        gain=gain.mean,
        lower_bound=bound,
        margin=gate.margin,
        guards=check_guards(gate.guards, rival.only(design), candidate.only(design)),
        tasks_to_settle=needed,
        is_worse=is_worse,
        slices=check_slices(design.slices, paired, gate.no_veto),
        allowances=_allowances(gate.reward_range, earned, design, len(cut_off)),
    )


def _range_to_allow(stated: tuple[float, float], earned: Sequence[float]) -> tuple[float, float]:
    """An end that rewards have passed is no limit, and nor is the furthest of them. So the range
    goes as far again.
    """
    low, high = min([stated[0], *earned]), max([stated[1], *earned])
    return 2 * low - stated[0], 2 * high - stated[1]


def _allowances(
    stated: tuple[float, float], earned: Sequence[float], design: SamplingDesign, cut_off: int
) -> list[str]:
    sentences = []
    if cut_off:
        sentences.append(
            f"Its gains on {cut_off} tasks do not count, since the default evaluate.max_tokens cut "
            "the rival's reply off. Set it to the length that you allow."
        )
    if (allowed := _range_to_allow(stated, earned)) != stated:
        sentences.append(
            f"This project has seen rewards from {earned[0]:g} to {earned[1]:g}, which "
            f"gate.reward_range [{stated[0]:g}, {stated[1]:g}] rules out, so the bound allows for "
            f"{allowed[0]:g} to {allowed[1]:g}. Set it to the true range."
        )
    if design.untested_share:
        sentences.append(
            f"{design.untested_share:.1%} of the tasks are in data.split_by families too large to "
            "test, and count as lost."
        )
    return sentences


def explain(trial: Comparison, rival: str, try_number: int) -> str:
    """`rival` is what to call it."""
    confidence = f"{100 * (1 - alpha_at(try_number)):.6g}"
    bound = (
        f"at try {try_number} on these test tasks its gain over {rival} is at least "
        f"{trial.lower_bound:+.3f} with {confidence[:6]}% confidence"
    )
    vetoes = " and ".join(_vetoes(trial))
    if trial.lower_bound > trial.margin:
        holds = "and every guard holds" + ", with no veto from a slice" * bool(trial.slices)
        ending = f"but {vetoes}" if vetoes else holds
        return f"{bound}, which is above the margin of {trial.margin:g}, {ending}."
    reason = f"{bound}, which is not above the margin of {trial.margin:g}"
    advice = [_what_would_settle(trial), *trial.allowances]
    return f"{reason}{f', and {vetoes}' * bool(vetoes)}. {' '.join(advice)}"


def _vetoes(trial: Comparison) -> list[str]:
    vetoes = [f"a guard failed: {'; '.join(trial.breaches)}"] if trial.breaches else []
    if falls := [f"the slice {check.fall}" for check in trial.fallen[:_FALLS_NAMED]]:
        more = len(trial.fallen) - len(falls)
        vetoes.append("; ".join(falls) + f"; and {more} more fell" * bool(more))
    return vetoes


def _what_would_settle(trial: Comparison) -> str:
    if trial.is_worse:
        return "These tasks settle it: it is not better by the margin."
    if trial.tasks_to_settle is None:
        return "No number of such tasks is likely to settle it."
    if trial.gain > trial.margin:
        return (
            f"If the gain is real, about {trial.tasks_to_settle} fresh test tasks would prove it."
        )
    return f"It looks no better, which about {trial.tasks_to_settle} fresh test tasks would settle."
