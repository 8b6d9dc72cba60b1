"""The gate's evaluations. Those that are compared are made together, and made once."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from etude.collection.budget import Budget
from etude.evaluation.targets import EvalTarget
from etude.history.folder import History
from etude.schema.files import copy, remove
from etude.schema.identity import digest
from etude.schema.layout import ROLLOUTS_FILE, Project
from etude.schema.records import Split
from etude.schema.tables import ROLLOUTS, TASKS, are_whole


class EvalCache:
    """A file, a database or a hosted model that the agent uses may change unseen. So a score is
    kept only with those that were made beside it, and only for `occasion`, this run's result. That
    is enough for a rerun to be no second roll of the dice.
    """

    def __init__(self, project: Project, work: Path, run: str, occasion: str) -> None:
        self._project, self._work, self._run, self._occasion = project, work, run, occasion
        self._history = History.of(project)
        splits: tuple[Split, ...] = ("val", "test")
        self.tasks = {split: list(TASKS.read(project.tasks(split))) for split in splits}

    def key(self, targets: list[EvalTarget], split: Split) -> str:
        tasks = sorted((task.task_id, digest(task.fields)) for task in self.tasks[split])
        return digest(sorted(map(_key, targets)), split, tasks, self._occasion)

    def has(self, targets: list[EvalTarget], split: Split) -> bool:
        """Scores with gaps do not count, or an outage would decide for good."""
        folder = self._folder(targets, split)
        files = [folder / _key(target) / ROLLOUTS_FILE for target in targets]
        is_kept = all(map(Path.exists, files)) and are_whole(folder)
        return is_kept and all(r.reward is not None for f in files for r in ROLLOUTS.read(f))

    def score(self, outs: Mapping[str, Path], targets: list[EvalTarget], split: Split) -> None:
        """Writes each target's rollouts to the folder that `outs` has for its name."""
        if not self.has(targets, split):
            self._run_together(targets, split)
        for target in targets:
            out = outs[target.name]
            with self._history.locked():
                copy(self._folder(targets, split) / _key(target), out)
            # It may have had another name then.
            rollouts = list(ROLLOUTS.read(out / ROLLOUTS_FILE))
            ROLLOUTS.write(out / ROLLOUTS_FILE, (replace(r, version=target.name) for r in rollouts))

    def _run_together(self, targets: list[EvalTarget], split: Split) -> None:
        # Never resumed, since whatever was fixed in between would help only the later side.
        remove(self._work / split)
        (work := self._work / split / secrets.token_hex(8)).mkdir(parents=True)
        tasks, root = self.tasks[split], self._project.root
        for target in targets:
            out, budget = work / "out" / _key(target), Budget(self._project, stops=False)
            target.run(tasks, split, root, work=work, out=out, budget=budget)
        with self._history.locked():
            copy(work / "out", self._folder(targets, split))

    def _folder(self, targets: list[EvalTarget], split: Split) -> Path:
        return self._history.evaluations / f"{self._run}-{self.key(targets, split)}"


def _key(target: EvalTarget) -> str:
    """The plan's key holds the hashes of the agent and the judge."""
    return digest(target.plan.key, target.policy_id)
