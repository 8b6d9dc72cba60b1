"""What became of the run, in a word and in a sentence."""

from dataclasses import dataclass
from typing import Literal

from etude.gate.contest import title
from etude.gate.decision import Decision
from etude.gate.promotion import standing
from etude.history.events import champion_id, promotable
from etude.history.folder import History
from etude.schema.records import Json

Tone = Literal["good", "open", "bad", "plain"]


@dataclass(frozen=True)
class Verdict:
    word: str
    tone: Tone
    sentence: str
    standing: str


def verdict(history: History, decision: Decision, metrics: Json) -> Verdict:
    return Verdict(*_outcome(history, decision, metrics), standing(history, decision))


def _outcome(history: History, decision: Decision, metrics: Json) -> tuple[str, Tone, str]:
    name, rival, events = decision.candidate, title(metrics["baseline"]), history.events()
    if decision.outcome == "refused":
        return "Not promoted", "bad", _refusal(decision, metrics)
    is_champion = champion_id(events) == decision.version_id
    own = [event.kind for event in events if event.version == decision.version_id]
    if not is_champion and "rolled_back" in own:
        return "Rolled back", "plain", f"{name} passed the gate, and has been rolled back."
    if decision.outcome == "kept":
        return "Unchanged", "plain", f"No version beat {name}, which was the champion already."
    scores = f"{metrics['best_reward']:.3f} against {metrics['baseline_reward']:.3f} for {rival}"
    if is_champion:
        return "Promoted", "good", f"{name} is the new champion, with a test reward of {scores}."
    if (waiting := promotable(events)) and waiting.key == decision.key:
        return "Waiting for you", "open", f"{name} passed the gate, with a test reward of {scores}."
    return "Not promoted", "plain", f"{name} passed the gate, but the champion has changed since."


def _refusal(decision: Decision, metrics: Json) -> str:
    name, rival = decision.candidate, title(metrics["baseline"])
    if not decision.trials:
        if decision.validation[name] > decision.validation[metrics["baseline"]]:
            return f"{name} led on validation, but was not fit to be tested."
        return f"No new version beat {rival} on the validation tasks."
    trial = next(trial for trial in decision.trials if trial.rival == metrics["baseline"])
    if trial.lower_bound > trial.margin and trial.fallen:
        others = f", and on {len(trial.fallen) - 1} more" * bool(trial.fallen[1:])
        worse = f"is worse on the slice '{trial.fallen[0].name}'{others}"
        return f"{name} scores higher than {rival} on the whole, but {worse}."
    if trial.lower_bound > trial.margin:
        broken = " and ".join(guard.metric for guard in trial.guards if guard.breach)
        return f"{name} scores higher than {rival}, but fails the guard on {broken}."
    by_margin = " by the margin" * bool(trial.margin)
    if trial.gain > trial.margin:
        return f"{name} may be better than {rival}{by_margin}, but the test tasks do not prove it."
    return f"{name} did not beat {rival}{by_margin} on the test tasks."
