"""The gate's comparison of two versions, in words."""

from etude.gate.decision import Comparison, as_confidence

_FALLS_NAMED = 3


def explain(trial: Comparison, rival: str, try_number: int) -> str:
    """Why a comparison came out as it did, in words. `rival` is what to call it."""
    assert trial.risk
    where = "the first of these" if trial.unseen else "these"
    bound = (
        f"at try {try_number} on {where} test tasks its gain over {rival} is at least "
        f"{trial.lower_bound:+.3f} with {as_confidence(trial.risk)} confidence"
    )
    vetoes = " and ".join(_vetoes(trial))
    if trial.gain_at_most is not None and trial.lower_bound <= trial.margin:
        span = f"between {trial.gain:+.3f} and {trial.gain_at_most:+.3f}"
        found = f"the held-out feedback puts its gain over {rival} {span}"
        if why := vetoes or "even the best case is a loss" * trial.is_worse:
            return f"{found}, and {why}."
        if trial.gain > trial.margin:
            return " ".join([f"{found}, but {bound}.", *trial.allowances])
        return f"{found}. Only serving its new replies can show their worth."
    if trial.lower_bound > trial.margin:
        holds = "and every guard holds" + ", with no veto from a slice" * bool(trial.slices)
        ending = f"but {vetoes}" if vetoes else holds
        doubts = (
            f" It looks worse on a slice than {v}, which failed to run again."
            for v in trial.not_rerun
        )
        passed = f"{bound}, which is above the margin of {trial.margin:g}, {ending}."
        return passed + "".join(doubts)
    reason = f"{bound}, which is not above the margin of {trial.margin:g}"
    stop = [f"The other {trial.unseen} were not run, as they were unlikely to change that."]
    advice = [*stop * bool(trial.unseen), _what_would_settle(trial), *trial.allowances]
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
    if (needed := trial.tasks_to_settle) is None:
        return "No number of such tasks is likely to settle it."
    if trial.gain > trial.margin:
        return f"If the gain is real, about {needed} fresh test tasks would prove it."
    return f"It looks no better, which about {needed} fresh test tasks would settle."
