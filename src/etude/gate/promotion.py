"""Acts on the gate's decisions: keeps what passed, promotes it, and undoes that."""

import os
import time

from etude.config.gate import GateSettings
from etude.config.plans import ReportPlan
from etude.gate import canary
from etude.gate.decision import Decision
from etude.history.card import StoredVersion, VersionCard, content_of
from etude.history.events import (
    PROMOTABLE,
    GateEvent,
    champion_id,
    live_canary,
    promotable,
    promotions,
    undone_to,
    was_rolled_back,
)
from etude.history.folder import History
from etude.history.splits import record_provenance
from etude.schema.errors import NotFound
from etude.schema.files import unreadable
from etude.schema.layout import START, Project
from etude.schema.tables import TASKS, are_whole
from etude.schema.version import Version, check_intact

_SAME_INCIDENT_SECONDS = 3600


def apply_decision(project: Project, decision: Decision, gate: GateSettings) -> None:
    """Records a decision, which may be from DVC's cache, and promotes by it. It is idempotent."""
    history, plan = History.of(project), ReportPlan.read(project.plan("report"))
    with history.locked():
        if decision.try_key:
            tasks = plan.design_in(project).counted(TASKS.read(project.tasks("test")))
            history.count_try(decision.try_key, decision.version_id, tasks, anew=False)
        earlier = [event for event in history.events() if event.version == decision.version_id]
        keys = [event.key for event in earlier if event.kind in (*PROMOTABLE, "refused")]
        if decision.outcome != "kept" and keys[-1:] != [decision.key]:
            origin = _store(project, history, decision) if decision.outcome in PROMOTABLE else None
            detail = decision.model_dump(include={"candidate", "reason", "champion_id", "try_key"})
            detail |= {"run": plan.run, "origin": origin}
            history.add(decision.outcome, decision.version_id, decision.key, **detail)
        live = live_canary(history.events())
        if live and live.version == decision.version_id and decision.outcome == "refused":
            canary.end(history, live, "canary_withdrawn", "the gate now refuses it")
        waiting = promotable(history.events())
        is_open = waiting and waiting.key == decision.key
        if waiting and is_open and not was_rolled_back(earlier, decision.version_id):
            _release(project, waiting, gate, plan.evaluation.task.is_traffic)


def _release(project: Project, decided: GateEvent, gate: GateSettings, is_traffic: bool) -> None:
    """Starts a canary or promotes, unless that is left to a person."""
    history = History.of(project)
    if not (gate.canary or (gate.promote == "auto" and decided.kind == "passed")):
        return
    if "DVC_EXP_BASELINE_REV" in os.environ:
        # An experiment ships nothing. A plain `dvc repro` of the same settings does.
        history.invalidate_track()
    elif not gate.canary:
        promote(history)
    # What beat only an endpoint has nothing to be served beside.
    elif is_traffic or decided.detail["origin"] or history.shipped:
        canary.start(project, decided, gate)


def _store(project: Project, history: History, decision: Decision) -> str | None:
    """Copies the candidate. A first one brings v0 along to fall back on, whose id is returned."""
    plan = ReportPlan.read(project.plan("report"))

    def store(name: str) -> str:
        version = Version.read(checkpoint := project.checkpoint(name))
        check_intact(checkpoint)
        if not are_whole(project.test(name)):
            raise unreadable(project.test(name), "a file in it is cut short")
        card = VersionCard(
            id=version.id,
            name=name,
            run=plan.run,
            lineage=decision.lineage.model_copy(update={"parent": version.parent}),
            model=plan.evaluation.model,
            sampler=plan.evaluation.sampler,
            decoding=plan.evaluation.decoding.by_value(),
            with_tips=plan.evaluation.with_tips,
            content=content_of(checkpoint),
        )
        history.store(card, checkpoint, project.test(name))
        return version.id

    store(decision.candidate)
    record_provenance(history, project.checkpoint(decision.candidate))
    return store(START) if decision.champion_id is None and plan.baseline is None else None


def promote(history: History) -> StoredVersion:
    with history.locked():
        if (passed := promotable(history.events())) is None:
            raise NotFound(f"no version waits for promotion. {_why_none(history)}")
        (stored := history.stored(passed.version)).verified()
        detail = {key: passed.detail[key] for key in ("candidate", "reason", "run", "origin")}
        history.add("promoted", passed.version, passed.key, **detail)
    return stored


def _why_none(history: History) -> str:
    last = next((e for e in reversed(history.events()) if e.kind != "tried"), None)
    if last is None:
        return "The gate has decided nothing yet. Run `dvc repro`."
    if last.kind in ("refused", "canary_rolled_back"):
        return str(last.detail["reason"])
    return f"{champion_status(history)} A version must pass the gate against it."


def roll_back(history: History) -> GateEvent:
    """Ends the canary if there is one, and otherwise undoes the last promotion."""
    with history.locked():
        if live := live_canary(history.events()):
            canary.end(history, live, "canary_rolled_back", "you asked for that")
        # A server may have been quicker than the person, who did not mean the champion.
        if (ended := _canary_just_ended(history)) and history.local.get("undone") != ended.key:
            history.note(undone=ended.key)
            return ended
        if not (standing := promotions(history.events())):
            raise NotFound("this project has no champion, so there is nothing to roll back.")
        last = standing[-1]
        if to := undone_to(standing):
            history.stored(to).verified()
        return history.add("rolled_back", last.version, candidate=last.detail["candidate"], to=to)


def _canary_just_ended(history: History) -> GateEvent | None:
    steps = (e for e in reversed(history.events()) if e.kind not in ("tried", "refused"))
    if (last := next(steps, None)) and last.kind in ("canary_rolled_back", "canary_withdrawn"):
        return last if time.time() < last.at + _SAME_INCIDENT_SECONDS else None
    return None


def adopt(history: History, version_id: str) -> bool:
    """Follows an alias that was moved by hand, if it is on a version that passed the gate."""
    with history.locked():
        events = history.events()
        passed = [e for e in events if e.kind in PROMOTABLE and e.version == version_id]
        if not (passed and history.has_version(version_id)):
            return False
        if champion_id(events) != version_id:
            reason = "Its alias was set by hand in MLflow."
            detail = {key: passed[-1].detail[key] for key in ("candidate", "origin")}
            history.add("promoted", version_id, **detail, reason=reason, run=None)
        return True


def champion_status(history: History, decision: Decision | None = None) -> str:
    """A sentence on who the champion is, and on what became of `decision`."""
    champion, waiting = history.champion, promotable(history.events())
    if decision and champion and champion.card.id == decision.version_id:
        return f"{decision.candidate} is the champion."
    present = f"The champion is {champion.label}." if champion else "There is no champion."
    own = [e for e in history.events() if decision and e.version == decision.version_id]
    if (live := live_canary(history.events())) and live in own:
        return f"{live.detail['reason']} {present}"
    if own and own[-1].kind in ("canary_rolled_back", "canary_withdrawn"):
        return f"{own[-1].detail['reason']} {present}"
    if decision and waiting and waiting.key == decision.key:
        return f"{decision.candidate} waits for `etude promote`. {present}"
    if decision and decision.outcome == "kept":
        return f"The champion has changed since. {present}"
    if decision and decision.outcome in PROMOTABLE:
        return f"The champion has changed since, so {decision.candidate} is not promoted. {present}"
    return present
