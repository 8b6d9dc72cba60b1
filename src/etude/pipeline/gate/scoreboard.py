"""The gate's evaluations. Each is made once, so that a rerun is no second roll of the dice."""

from dataclasses import replace
from pathlib import Path

from etude.evaluate.guards import Evaluation
from etude.history.folder import History
from etude.pipeline.budget import Budget
from etude.pipeline.contenders import Contender, read_evaluation
from etude.schema.files import copy
from etude.schema.identity import digest
from etude.schema.layout import ROLLOUTS_FILE, Project
from etude.schema.records import Split
from etude.schema.tables import ROLLOUTS, TASKS, are_whole


class Scoreboard:
    """`occasion` names this run's result. Scores that an endpoint had a part in, as the policy
    or as a judge, last no longer than that, since the model behind it may change unannounced.
    """

    def __init__(self, project: Project, work: Path, occasion: str) -> None:
        self._project, self._work, self._occasion = project, work, occasion
        self._history = History.of(project)
        splits: tuple[Split, ...] = ("val", "test")
        self.tasks = {split: list(TASKS.read(project.tasks(split))) for split in splits}

    def key(self, contender: Contender, split: Split) -> str:
        """The plan's key holds the hashes of the agent and the judge."""
        may_drift = contender.plan.sampler.name == "openai" or contender.plan.auxiliary_models
        occasion = self._occasion if may_drift else None
        tasks = sorted((task.task_id, digest(task.fields)) for task in self.tasks[split])
        return digest(contender.plan.key, contender.policy_id, split, tasks, occasion)

    def has(self, contender: Contender, split: Split) -> bool:
        """One with gaps does not count: they would weigh against every later candidate."""
        rollouts = self._folder(contender, split) / ROLLOUTS_FILE
        is_kept = rollouts.exists() and are_whole(rollouts.parent)
        return is_kept and all(r.reward is not None for r in ROLLOUTS.read(rollouts))

    def keep(self, contender: Contender, split: Split, folder: Path) -> None:
        with self._history.locked():
            copy(folder, self._folder(contender, split))

    def score(self, contender: Contender, split: Split, out: Path | None = None) -> Evaluation:
        out = out or self._work / f"{contender.name}-{split}"
        if self.has(contender, split):
            with self._history.locked():
                copy(self._folder(contender, split), out)
            # It may have had another name then.
            rollouts = list(ROLLOUTS.read(out / ROLLOUTS_FILE))
            ROLLOUTS.write(
                out / ROLLOUTS_FILE, (replace(r, version=contender.name) for r in rollouts)
            )
        else:
            budget = Budget(self._project, stops=False)
            tasks, root = self.tasks[split], self._project.root
            contender.run(tasks, split, root, work=self._work, out=out, budget=budget)
            self.keep(contender, split, out)
        return read_evaluation(contender.name, out)

    def _folder(self, contender: Contender, split: Split) -> Path:
        return self._history.evaluations / f"{contender.weights_id}-{self.key(contender, split)}"
