"""Sets a run's best version against its rivals: on validation, and only then on the test tasks."""

import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from etude.collection.budget import Budget
from etude.config.plans import ReportPlan
from etude.evaluation.cache import EvalCache
from etude.evaluation.results import VersionResult, earned_in
from etude.evaluation.scores import Evaluation
from etude.evaluation.targets import (
    EvalTarget,
    cut_off_by_default,
    metrics_of,
    of_champion,
    of_checkpoint,
    of_endpoint,
    read_evaluation,
)
from etude.gate.decision import Decision, title
from etude.gate.rule import explain, try_against
from etude.history.card import Lineage
from etude.history.folder import History
from etude.schema.files import copy
from etude.schema.identity import digest
from etude.schema.layout import CHAMPION, START, Project
from etude.schema.rewards import extremes
from etude.schema.version import Version, check_intact


@dataclass(frozen=True)
class GateResult:
    decision: Decision
    best: str  # of the run's versions, on validation
    baseline: Evaluation  # on the test tasks
    tested: Evaluation | None  # `best` on them, if it got that far
    earned: list[float]  # the lowest and the highest reward that the project has seen


def run_gate(
    project: Project, plan: ReportPlan, results: dict[str, VersionResult], work: Path
) -> GateResult:
    return Contest(project, plan, results, work).decide()


class Contest:
    def __init__(
        self, project: Project, plan: ReportPlan, results: dict[str, VersionResult], work: Path
    ) -> None:
        """`results` are those of the run's versions, from the earliest on."""
        self._project, self._plan, self._work = project, plan, work
        self._history = History.of(project)
        self._earned = self._history.widen_rewards(earned_in(results.values()))
        names = [name for name, result in results.items() if result.validation]
        self._own = {n: of_checkpoint(n, plan.evaluation, project.checkpoint(n)) for n in names}
        self._validated = {name: self._read(name, project.evaluation(name)) for name in names}
        self._validation: dict[str, float] = {}
        occasion = digest(plan.run, [version.policy_id for version in self._own.values()])
        self._cache = EvalCache(project, work, plan.run, occasion)
        self._champion = self._find_champion()
        resources = self._own[START].resources
        self._endpoint = plan.baseline and of_endpoint(plan.baseline, plan.evaluation, resources)

    def _find_champion(self) -> EvalTarget | None:
        """What is shipped. It has its name in this run, if one of its versions answers alike."""
        if (stored := self._history.shipped) is None:
            return None
        if stored.evidence.exists():
            self._read(CHAMPION, stored.evidence)
        resources, root = self._own[START].resources, self._project.root
        champion = of_champion(stored, self._plan.evaluation, resources, root)
        return next((v for v in self._own.values() if v.answers_as(champion)), champion)

    def decide(self) -> GateResult:
        start = self._own[START]
        rivals = [rival for rival in (self._champion, self._endpoint) if rival] or [start]
        self._validate(rivals)
        best = self._highest(list(self._own.values()))
        if best is self._champion and best is not start:
            decision = self._decision(best, "kept", f"{best.name} is the champion already.")
            baseline, tested = self._test([self._endpoint or start, best])
            return GateResult(decision, best.name, baseline, tested, self._earned)
        strongest = self._highest(rivals)
        taken = {rival.policy_id for rival in rivals}
        new = [version for version in self._own.values() if version.policy_id not in taken]
        candidate = self._highest(new or [best])
        if not (objection := self._objection(candidate, strongest, taken)):
            return self._try(candidate, rivals)
        [baseline], decision = (
            self._test([strongest]),
            self._decision(candidate, "refused", objection),
        )
        own_score = baseline if best is strongest else None
        return GateResult(decision, best.name, baseline, own_score, self._earned)

    def _validate(self, rivals: list[EvalTarget]) -> None:
        """Scores the rivals that this run has not, and then all on one scale."""
        self._rank()
        for rival in rivals:
            if rival.name not in self._own or self._leads_by_an_old_score(rival.name):
                out = self._work / f"{rival.name}-val"
                self._cache.score({rival.name: out}, [rival], "val")
                self._validated[rival.name] = self._read(rival.name, out)
        self._rank()

    def _rank(self) -> None:
        for name, evaluation in self._validated.items():
            metrics = metrics_of(evaluation.rollouts, self._plan.evaluation, self._earned)
            self._validation[name] = metrics["reward"]

    def _leads_by_an_old_score(self, name: str) -> bool:
        """Then a world that has grown harder since would keep every new version from its try."""
        began_at = Budget(self._project).began_at
        newer = [
            other
            for other in self._own
            if any((r.ended_at or 0) >= began_at for r in self._validated[other].rollouts)
        ]
        is_old = bool(newer) and name not in newer
        return is_old and all(self._validation[name] >= self._validation[n] for n in self._own)

    def _read(self, name: str, folder: Path) -> Evaluation:
        evaluation = read_evaluation(name, folder)
        self._earned = self._history.widen_rewards(extremes(evaluation.rollouts))
        return evaluation

    def _highest(self, targets: list[EvalTarget]) -> EvalTarget:
        """A tie goes to the first."""
        return max(targets, key=lambda target: self._validation[target.name])

    def _objection(self, candidate: EvalTarget, rival: EvalTarget, taken: set[str]) -> str | None:
        """Why the candidate is not worth one of the test tasks' tries."""
        if candidate.policy_id in taken:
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

    def _try(self, candidate: EvalTarget, rivals: list[EvalTarget]) -> GateResult:
        cache, plan, everyone = self._cache, self._plan, [*rivals, candidate]
        key = cache.key(everyone, "test")
        # Counted before any result can be seen.
        number = self._history.count_try(
            key,
            Version.read(self._project.checkpoint(candidate.name)).id,
            plan.design.counted(cache.tasks["test"]),
            anew=not cache.has(everyone, "test"),
        )
        *baselines, tested = self._test(everyone)
        if rivals[0] is not self._champion:
            # Where it has run so far, it may have had room to finish. A champion is served so.
            cut_off = cut_off_by_default(rivals[0], self._project.test(rivals[0].name))
            baselines[0] = replace(baselines[0], cut_off=cut_off)
        rules = (plan.gate, number, plan.evaluation.task.failure_reward, plan.design, self._earned)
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
        return GateResult(decision, candidate.name, baselines[hardest], tested, self._earned)

    def _test(self, targets: list[EvalTarget]) -> list[Evaluation]:
        outs = {target.name: self._project.test(target.name) for target in targets}
        self._cache.score(outs, targets, "test")
        for name in outs.keys() - self._own.keys():
            copy(self._work / f"{name}-val", self._project.rival_evaluation(name))
        return [self._read(name, out) for name, out in outs.items()]

    def _title(self, rival: EvalTarget) -> str:
        if rival is self._champion and rival.name != CHAMPION and self._history.champion:
            return f"{rival.name} (the champion)"
        return title(rival.name)

    def _decision(self, candidate: EvalTarget, outcome: Any, reason: str, **trial: Any) -> Decision:
        version = Version.read(self._project.checkpoint(candidate.name))
        champion_id = stored.card.id if (stored := self._history.champion) else None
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


def git_state(root: Path) -> tuple[str | None, bool]:
    """The commit, if there is one, and whether tracked files other than dvc.lock differ from it."""
    commit = _git(root, "rev-parse", "--verify", "--quiet", "HEAD")
    status = ("--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
    return commit or None, bool(commit and _git(root, *status, "--", ".", ":!dvc.lock"))


def _git(root: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return done.stdout.decode(errors="replace").strip()
