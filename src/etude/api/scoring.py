"""Scores one target with today's agent, outside any run."""

from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from etude.config.compose import Config
from etude.config.settings import AuxiliarySettings
from etude.engines.openai.backend import probe
from etude.evaluation import targets
from etude.evaluation.scores import Evaluation
from etude.evaluation.targets import EvalTarget, metrics_of, read_evaluation
from etude.gate.guards import compare_with_past
from etude.history.backup import merge_backup
from etude.history.folder import History
from etude.history.lookup import champion_of, check_version
from etude.pipeline.stages.plan import Planner
from etude.schema.files import copy, write_json
from etude.schema.identity import digest
from etude.schema.layout import CHAMPION, METRICS_FILE, START, Project
from etude.schema.records import Json, Split, Task
from etude.schema.resources import Resource, read_resources
from etude.schema.version import Version


class Evaluator:
    """Scores a version, the champion or an endpoint, for `etude eval`."""

    def __init__(self, project: Project, config: Config, out: Path | None) -> None:
        self._project, self._gate, self._out = project, config.settings.gate, out
        self._history = History.of(project)
        merge_backup(self._history, project.history_backup)
        planner = Planner(project, config)
        self._plan, self._tasks = planner.evaluation(), planner.splits.tasks
        self._design = planner.splits.design
        self._resources: dict[str, Resource] = {**planner.resources}

    def score(self, wanted: str | AuxiliarySettings, split: Split) -> Json:
        target, tasks = self._contender(wanted), self._tasks[split]
        counted = {}
        if split == "test" and target.checkpoint and not self._is_incumbent(target):
            # Choosing among versions by their test scores uses the tasks up as the gate does.
            version_id = Version.read(target.checkpoint).id
            ids = self._design.counted(tasks)
            key = digest("eval", self._plan.key, target.policy_id, ids)
            counted["try"] = self._history.count_try(key, version_id, ids, anew=False)
        return self._finish(self._run(target, tasks, split).only(self._design), split, counted)

    def check_champion(self) -> Json:
        """Scores the champion on its promotion's test tasks, as new ones could feign a fall."""
        past = read_evaluation(CHAMPION, champion_of(self._project).evidence)
        tasks = list({r.task_id: Task(r.task_id, r.task) for r in past.rollouts}.values())
        if not all(self._plan.split_by in task.fields for task in tasks):
            self._plan = self._plan.model_copy(update={"split_by": None})
        now = self._run(self._contender(CHAMPION), tasks, "test")
        change = compare_with_past(
            past, now, self._gate, self._plan.task.failure_reward, self._plan.split_by
        )
        return self._finish(now, "test", asdict(change))

    def _contender(self, wanted: str | AuxiliarySettings) -> EvalTarget:
        plan, resources = self._plan, self._resources
        if isinstance(wanted, AuxiliarySettings):
            probe(wanted, [plan.decoding], role="the endpoint")
            return targets.of_endpoint(wanted, plan, resources)
        if wanted == CHAMPION:
            champion = champion_of(self._project)
            return targets.of_champion(champion, plan, resources, self._project.root)
        if wanted == "base" and wanted not in self._project.versions():
            return EvalTarget(wanted, plan, None, resources)
        checkpoint = check_version(self._project, wanted, plan.model)
        return EvalTarget(wanted, plan, checkpoint, resources | read_resources(checkpoint))

    def _is_incumbent(self, target: EvalTarget) -> bool:
        if target.name in (START, CHAMPION):
            return True
        champion = self._history.champion and self._contender(CHAMPION)
        return bool(champion and champion.policy_id == target.policy_id)

    def _run(self, target: EvalTarget, tasks: list[Task], split: Split) -> Evaluation:
        with TemporaryDirectory() as folder:
            out = Path(folder, "out")
            target.run(tasks, split, self._project.root, work=Path(folder), out=out)
            if self._out:
                copy(out, self._out)
            return read_evaluation(target.name, out)

    def _finish(self, evaluation: Evaluation, split: Split, more: Json) -> Json:
        guarded = {name: evaluation.measures[name] for name in ("error_rate", "length")}
        metrics = metrics_of(evaluation.rollouts, self._plan)
        result = {"version": evaluation.name, "split": split, **metrics, **guarded, **more}
        if self._out:
            write_json(self._out / METRICS_FILE, result)
        return result
