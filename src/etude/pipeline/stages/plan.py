"""Checks everything, then writes each stage's settings. A bad edit therefore touches nothing."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from etude.algorithms import choice
from etude.collection.budget import begin_budget
from etude.config import plans
from etude.config.algorithm import EXPERT, TIP_KEYS, AlgorithmSettings
from etude.config.compose import Config, VersionLine, blamed_on, compose
from etude.config.plans import TrackPlan
from etude.config.sent import sent_decodings
from etude.config.settings import (
    CollectSettings,
    DecodingSettings,
    ModelSettings,
    SamplerSettings,
    Settings,
)
from etude.config.verl.section import engine_settings
from etude.evaluation.targets import runnable_model
from etude.history.backup import check_up_to_date, merge_backup
from etude.history.events import promotions
from etude.history.folder import History
from etude.history.lookup import find_start
from etude.history.splits import record_splits
from etude.pipeline import checks, engine_checks
from etude.pipeline.algorithm_checks import (
    ROLES,
    AlgorithmChecks,
    check_staleness,
    check_trainers,
)
from etude.pipeline.stages.tasks import catalog_last_run, splits_of, start_path
from etude.runner.spec import agent_hash
from etude.schema.files import remove
from etude.schema.identity import digest, path_digest
from etude.schema.layout import Project
from etude.schema.resources import read_resources, to_json
from etude.tracking.params import check_tracking, plan_track
from etude.utils.fingerprint import Fingerprints

log = logging.getLogger(__name__)

# These say what is done about a decision, and have no part in making it.
_ACTIONS_UNSET = {"promote": "auto", "on_promote": None, "webhook": None}


def plan(project: Project, config: Config | None = None) -> None:
    config = config or compose(project.root)
    history = History.of(project)
    merge_backup(history, project.history_backup)
    check_up_to_date(project)
    planner = Planner(project, config)
    # All are made before any is written.
    files = planner.files()
    written = {file for path, stage_plan in files.items() for file in stage_plan.write(path)}
    for stale in set(project.plans.rglob("*.json")) - written:
        remove(stale)
    catalog_last_run(project, config.settings.task)
    record_splits(history, config.settings.data, planner.splits)
    begin_budget(project, config.settings)
    for note in engine_checks.notes(config):
        log.info("%s", note)
    log.info("Planned %s, with %s.", ", ".join(config.versions), planner.model.path)


def _decoding_of(section: DecodingSettings) -> DecodingSettings:
    return DecodingSettings(**section.model_dump(include=set(DecodingSettings.model_fields)))


def _start_hash(start: Path | None) -> str:
    """With its templates as they now read, since they may refer to variables."""
    return digest(path_digest(start), to_json(read_resources(start))) if start else "base"


class Planner:
    """Making one checks everything, and writes nothing."""

    def __init__(self, project: Project, config: Config) -> None:
        self._project, self._config, self._run = project, config, config.settings
        root, run = project.root, config.settings
        engine_checks.check_verl_keys(config, root)
        check_tracking(config)
        self.resources = checks.check_agent(config, root)
        checks.check_runners(config)
        checks.check_paths(config)
        engine_checks.check_samplers(config)
        engine_checks.check_quantization(config)
        check_trainers(config)
        check_staleness(config)
        engine_checks.check_verl(config, root)
        self._history = History.of(project)
        with blamed_on(config, "start"):
            if start := start_path(run):
                find_start(start, project)
        self.splits = splits_of(project, run)
        self.model: ModelSettings = checks.check_model(config, root)
        engine_checks.check_vllm(config, self.model, root)
        self._start = checks.check_start(config, self.model, project)
        if champion := self._history.champion:
            runnable_model(champion, root)
        templates = {*self.resources, *(read_resources(self._start) if self._start else ())}
        self._algorithms = AlgorithmChecks(run, templates, len(self.splits.tasks["train"]), root)
        for line in config.versions.values():
            self._algorithms.hashes(line)
        self._code = Fingerprints(root)
        self._data_hash = digest(asdict(self.splits)["tasks"])
        self._start_hash = _start_hash(self._start)
        self._agent_hash = agent_hash(run.task, root)

    def files(self) -> dict[Path, plans.Plan]:
        files = dict(self._training_files())
        run = digest([stage_plan.key for stage_plan in files.values()])
        path = self._project.plan
        return files | {path("report"): self._report(run), path("track"): self._track()}

    def _training_files(self) -> Iterator[tuple[Path, plans.Plan]]:
        path = self._project.plan
        yield path("tasks"), self._tasks()
        yield path("setup"), self._setup()
        yield path("evaluate"), self.evaluation()
        for name, line in self._config.versions.items():
            adapt = plans.AdaptPlan(
                hashes=self._hashes("adapt") | self._own(line, "advantage"),
                algorithm=line.settings.algorithm.only(*choice.KEYS),
            )
            yield path("collect", name), self._collect(line)
            yield path("adapt", name), adapt
            yield path("train", name), self._train(line)

    def _hashes(self, stage: str, **others: str) -> dict[str, str]:
        return {"library": self._code.of(f"etude.pipeline.stages.{stage}"), **others}

    def _own(self, line: VersionLine, *keys: str) -> dict[str, str]:
        """The hashes of the user's functions and files that these keys of `algorithm` name."""
        return {key: found for key, found in self._algorithms.hashes(line).items() if key in keys}

    def _tasks(self) -> plans.TasksPlan:
        return plans.TasksPlan(
            hashes=self._hashes("tasks", data=self._data_hash),
            task=self._run.task,
            data=self._run.data,
            val_tasks=self._run.evaluate.val_tasks,
            test_tasks=self._run.evaluate.test_tasks,
            slices=self._run.evaluate.slices,
            **(self._run.model_dump(include={"start"}) if start_path(self._run) else {}),
        )

    def _setup(self) -> plans.SetupPlan:
        config = self._config

        def samplers(name: str) -> list[SamplerSettings]:
            return [s.settings.sampler for s in engine_checks.distinct_samplers(config, name)]

        return plans.SetupPlan(
            hashes=self._hashes("setup", start=self._start_hash),
            seed=self._run.seed,
            model=self.model,
            **(self._run.model_dump(include={"start"}) if self._start else {"start": None}),
            resources=self.resources,
            endpoint=self._run.sampler if self._run.sampler.name == "openai" else None,
            # Setup tries the smallest cache, so that no later stage is the first to find it short.
            embedded_sampler=min(samplers("embedded"), key=lambda s: s.cache_mb, default=None),
            embedded_trainer=bool(engine_checks.training_lines(config, "embedded")),
            training_endpoints=engine_checks.training_endpoints(config),
            vllm_servers=[sampler for sampler in samplers("vllm") if sampler.base_url],
            baseline=self._run.evaluate.baseline,
            sent=sent_decodings(config),
            advisers={
                f"algorithm.{role}": self._run.auxiliary_models[name]
                for line in config.versions.values()
                for role in ROLES
                if (name := getattr(line.settings.algorithm, role)) in self._run.auxiliary_models
            },
        )

    def _agent(self, stage: str, settings: Settings) -> dict[str, Any]:
        return {
            "hashes": self._hashes(stage, agent=self._agent_hash),
            "seed": settings.seed,
            "task": settings.task,
            "model": self.model,
            "sampler": settings.sampler,
            "runners": checks.with_role(settings.runners),
            "auxiliary_models": settings.auxiliary_models,
        }

    def evaluation(self) -> plans.EvaluatePlan:
        evaluate = self._run.evaluate
        return plans.EvaluatePlan(
            **self._agent("evaluate", self._run),
            decoding=_decoding_of(evaluate),
            samples=evaluate.samples,
            pass_reward=evaluate.pass_reward,
            split_by=self._run.data.split_by,
            with_tips=evaluate.tips,
        )

    def _report(self, run: str) -> plans.ReportPlan:
        # A new champion calls for a new decision, unless this very run made it.
        rivals = [e.version for e in promotions(self._history.events()) if e.detail["run"] != run]
        champion = rivals[-1] if rivals else "none"
        return plans.ReportPlan(
            hashes=self._hashes("report", data=self._data_hash, champion=champion),
            run=run,
            evaluation=self.evaluation(),
            parents={name: line.parent for name, line in self._config.versions.items()},
            baseline=self._run.evaluate.baseline,
            gate=self._run.gate.model_copy(update=_ACTIONS_UNSET),
            design=self.splits.design,
        )

    def _collect(self, line: VersionLine) -> plans.CollectPlan:
        settings, algorithm = line.settings, line.settings.algorithm
        agent, collect = self._agent("collect", settings), settings.collect
        decoding, keys = _decoding_of(collect), ["file", "teacher"]
        if algorithm.searches:
            # Of `collect`, a search uses only the decoding.
            keys, collect = [*type(algorithm).model_fields], CollectSettings()
        elif algorithm.groups_with_signal:
            keys += ["groups_with_signal", "max_draws", "advantage"]
        elif algorithm.name == "empo2":
            keys += TIP_KEYS
        agent["hashes"] |= self._own(line, *keys) | (
            {"data": self._data_hash} if algorithm.file else {}
        )
        deciding = algorithm.only(*keys)
        if deciding.samples_itself and keys == ["file", "teacher"]:
            # All that learn from the model's own rollouts can share them.
            deciding = AlgorithmSettings()
        if algorithm.teacher and algorithm.teacher != EXPERT:
            teacher = settings.auxiliary_models[algorithm.teacher]
            agent["sampler"] = SamplerSettings(name="openai", **teacher.model_dump())
        if algorithm.name == "apo":
            # Prompts are compared as they will be evaluated.
            decoding = _decoding_of(settings.evaluate)
        return plans.CollectPlan(
            **agent,
            decoding=decoding,
            parent=line.parent,
            collect=collect,
            algorithm=deciding,
            data=self._run.data if algorithm.file else None,
            embedder=self._algorithms.embedder(line),
        )

    def _train(self, line: VersionLine) -> plans.TrainPlan:
        parent, settings = line.parent, line.settings
        return plans.TrainPlan(
            hashes=self._hashes("train", **self._ranks_code(settings))
            | self._algorithms.hashes(line),
            parent=parent,
            seed=settings.seed,
            model=self.model,
            algorithm=settings.algorithm,
            trainer=settings.trainer,
            runners=checks.with_role(settings.runners),
            train=settings.train,
            sampled_by=settings.sampler.name,
            verl_engine=engine_settings(line.verl, settings),
            later_rounds=self._collect(line) if settings.train.online_steps > 1 else None,
        )

    def _ranks_code(self, settings: Settings) -> dict[str, str]:
        """verl's ranks are started by name, so no import leads to them."""
        modules = ("worker", "cpu_platform") if settings.trainer.name == "verl" else ()
        return {f"verl_{name}": self._code.of(f"etude.engines.verl.{name}") for name in modules}

    def _track(self) -> TrackPlan:
        hashes = self._hashes("track", mirror=self._code.of("etude.tracking.mirror"))
        inputs = {"data": self._data_hash, "agent": self._agent_hash}
        own = {
            digest(found)
            for line in self._config.versions.values()
            if (found := self._algorithms.hashes(line))
        }
        inputs |= {"algorithm": digest(sorted(own))} if own else {}
        return plan_track(
            self._config, self.model, self.resources, self._history, self._start, hashes, inputs
        )
