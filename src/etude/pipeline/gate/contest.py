"""Sets a run's best version against its rivals: on validation, and only then on the test tasks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.evaluate.decision import Decision
from etude.evaluate.gate import explain, try_against
from etude.evaluate.guards import Evaluation
from etude.history.card import Lineage
from etude.history.folder import History
from etude.pipeline.contenders import Contender, of_champion, of_checkpoint, of_endpoint
from etude.pipeline.evaluate import metrics_of
from etude.pipeline.gate.scoreboard import Scoreboard
from etude.pipeline.gate.source_control import git_state
from etude.pipeline.plans import ReportPlan
from etude.schema.identity import digest
from etude.schema.layout import CHAMPION, ENDPOINT, START, Project
from etude.schema.version import Version, check_intact


@dataclass(frozen=True)
class Outcome:
    decision: Decision
    best: str  # of the run's versions, on validation
    baseline: Evaluation  # on the test tasks
    tested: Evaluation | None  # `best` on them, if it got that far


class Contest:
    def __init__(
        self, project: Project, plan: ReportPlan, rewards: dict[str, float], work: Path
    ) -> None:
        """`rewards` are those of the run's versions on validation, from the earliest on."""
        self._project, self._plan = project, plan
        self._history, self._validation = History.of(project), dict(rewards)
        self._own = {n: of_checkpoint(n, plan.evaluation, project.checkpoint(n)) for n in rewards}
        occasion = digest(plan.run, [version.policy_id for version in self._own.values()])
        self._board = Scoreboard(project, work, occasion)
        self._held = self._history.champion
        self._champion = self._find_champion()
        resources = self._own[START].resources
        self._endpoint = plan.baseline and of_endpoint(plan.baseline, plan.evaluation, resources)

    def _find_champion(self) -> Contender | None:
        """Under its name in this run, if it is one of the run's versions."""
        if self._held is None:
            return None
        resources, root = self._own[START].resources, self._project.root
        champion = of_champion(self._held, self._plan.evaluation, resources, root)
        return next((v for v in self._own.values() if v.policy_id == champion.policy_id), champion)

    def decide(self) -> Outcome:
        best = self._highest(list(self._own.values()))
        start = self._own[START]
        if best is self._champion and best is not start:
            decision = self._decision(best, "kept", f"{best.name} is the champion already.")
            return Outcome(
                decision, best.name, self._test(self._endpoint or start), self._test(best)
            )
        rivals = [rival for rival in (self._champion, self._endpoint) if rival] or [start]
        for rival in rivals:
            if rival.name not in self._validation:
                rollouts = self._board.score(rival, "val").rollouts
                self._validation[rival.name] = metrics_of(rollouts, rival.plan)["reward"]
        strongest = self._highest(rivals)
        taken = {rival.policy_id for rival in rivals}
        new = [version for version in self._own.values() if version.policy_id not in taken]
        candidate = self._highest(new or [best])
        if not (objection := self._objection(candidate, strongest)):
            return self._try(candidate, rivals)
        baseline = self._test(strongest)
        tested = baseline if best is strongest else None
        return Outcome(self._decision(candidate, "refused", objection), best.name, baseline, tested)

    def _highest(self, contenders: list[Contender]) -> Contender:
        """A tie goes to the first."""
        return max(contenders, key=lambda contender: self._validation[contender.name])

    def _objection(self, candidate: Contender, rival: Contender) -> str | None:
        """Why the candidate is not worth one of the test tasks' tries."""
        if candidate.policy_id == rival.policy_id:
            return f"No version differs from {self._title(rival)}, so there is nothing to try."
        reward, to_beat = self._validation[candidate.name], self._validation[rival.name]
        if reward <= to_beat:
            return (
                f"{candidate.name} is refused: on validation it scores {reward:.3f} against "
                f"{to_beat:.3f} for {self._title(rival)}, so it was not tried on the test tasks."
            )
        # Not a refusal, which would stand after the file has been restored.
        check_intact(self._project.checkpoint(candidate.name))
        return None

    def _try(self, candidate: Contender, rivals: list[Contender]) -> Outcome:
        board, evaluation = self._board, self._plan.evaluation
        everyone = [candidate, *rivals]
        key = digest([board.key(contender, "test") for contender in everyone])
        # Counted before any result can be seen.
        number = self._history.count_try(
            key,
            Version.read(self._project.checkpoint(candidate.name)).id,
            [task.task_id for task in board.tasks["test"]],
            anew=not all(board.has(contender, "test") for contender in everyone),
        )
        # If it becomes the champion, the next run needs this.
        board.keep(candidate, "val", self._project.evaluation(candidate.name))
        baselines = [self._test(rival) for rival in rivals]
        tested = self._test(candidate)
        rules = (self._plan.gate, number, evaluation.task.failure_reward, evaluation.split_by)
        trials = [try_against(baseline, tested, *rules) for baseline in baselines]
        hardest = min(range(len(trials)), key=lambda n: (trials[n].passed, trials[n].lower_bound))
        passed = trials[hardest].passed
        reason = explain(trials[hardest], self._title(rivals[hardest]), number)
        decision = self._decision(
            candidate,
            "passed" if passed else "refused",
            f"{candidate.name} {'passes the gate' if passed else 'is refused'}: {reason}",
            try_key=key,
            try_number=number,
            trials=trials,
        )
        return Outcome(decision, candidate.name, baselines[hardest], tested)

    def _test(self, contender: Contender) -> Evaluation:
        return self._board.score(contender, "test", self._project.test(contender.name))

    def _title(self, rival: Contender) -> str:
        if rival is self._champion and rival.name != CHAMPION:
            return f"{rival.name} (the champion)"
        return title(rival.name)

    def _decision(self, candidate: Contender, outcome: Any, reason: str, **trial: Any) -> Decision:
        version = Version.read(self._project.checkpoint(candidate.name))
        champion_id = self._held.card.id if self._held else None
        commit, is_dirty = git_state(self._project.root)
        return Decision(
            key=digest(version.id, champion_id, reason, trial.get("try_key")),
            outcome=outcome,
            reason=reason,
            candidate=candidate.name,
            version_id=version.id,
            champion_id=champion_id,
            lineage=Lineage(
                parent=version.parent,
                data_hash=self._plan.hashes["data"],
                git_commit=commit,
                git_dirty=is_dirty,
            ),
            validation=self._validation,
            **trial,
        )


def title(name: str) -> str:
    return {CHAMPION: "the champion", ENDPOINT: "the baseline endpoint"}.get(name, name)
