"""Runs the stages in this process, in dvc.yaml's order, and skips those that are up to date."""

import importlib
import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from etude.pipeline.shorten import shorten
from etude.schema.errors import OutOfBudget
from etude.schema.files import read_json, remove, write_json
from etude.schema.identity import digest, path_digest
from etude.schema.layout import DECISION_FILE, METRICS_FILE, START, SUMMARY_FILE, Project
from etude.schema.version import VERSION_FILE, is_intact

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Stage:
    name: str
    version: str | None
    deps: list[Path]  # its plan, and then the rest
    outs: list[Path]


def drive(project: Project, parents: Mapping[str, str], evaluated: Collection[str]) -> None:
    *stages, report = _stages(project, parents)
    for stage in stages:
        try:
            _bring_up_to_date(
                project, stage, stage.name != "evaluate" or stage.version in evaluated
            )
        except OutOfBudget as reason:
            shorten(project, str(stage.version), str(reason))
            break
    _bring_up_to_date(project, report, True)
    _run(project, "track")


def _bring_up_to_date(project: Project, stage: _Stage, is_wanted: bool) -> None:
    stamp = project.runs / "_done" / f"{stage.name}@{stage.version or ''}.json"
    plan = read_json(stage.deps[0])
    # A hash may have a setting's name, as `data` and `start` do.
    hashes = {name: [found, plan.get(name)] for name, found in plan.pop("hashes").items()}
    inputs = {**plan, **hashes, "inputs": _content(stage.deps[1:])}
    if stamp.exists():
        before, now = read_json(stamp), inputs | {"outputs": _content(stage.outs)}
        if not (changed := [key for key in now if before.get(key) != now[key]]):
            return
        label = " ".join(filter(None, [stage.name, stage.version]))
        log.info("Redoing %s. Changed: %s.", label, ", ".join(changed))
        if stage.name in ("collect", "train"):
            _set_aside(project, stage, digest(before))
    for stale in (stamp, *stage.outs):
        remove(stale)
    if is_wanted:
        _run(project, stage.name, *filter(None, [stage.version]))
        write_json(stamp, inputs | {"outputs": _content(stage.outs)})


def _set_aside(project: Project, stage: _Stage, name: str) -> None:
    folder = project.replaced / f"{stage.name}@{stage.version}-{name}"
    folder.mkdir(parents=True, exist_ok=True)
    for out in filter(Path.exists, stage.outs):
        if not (folder / out.name).exists():
            out.rename(folder / out.name)
    log.info("What it had made is in %s, which `keep` frees, and you may delete.", folder)


def _run(project: Project, stage: str, *arguments: str) -> None:
    getattr(importlib.import_module(f"etude.pipeline.stages.{stage}"), stage)(project, *arguments)


def _content(paths: list[Path]) -> str:
    return digest([_digest_of(path) if path.exists() else None for path in paths])


def _digest_of(path: Path) -> str:
    # `keep` frees a checkpoint's optimizer state, which must not have it trained again.
    if (path / VERSION_FILE).exists() and is_intact(path):
        return path_digest(path / VERSION_FILE)
    return path_digest(path)


def _stages(project: Project, parents: Mapping[str, str]) -> Iterator[_Stage]:
    plan, train_tasks = project.plan, project.tasks("train")

    def identity(version: str) -> Path:
        return project.checkpoint(version) / VERSION_FILE

    def evaluate(version: str) -> _Stage:
        deps = [plan("evaluate"), project.tasks("val"), identity(version)]
        outs = [project.evaluation(version), project.score(version)]
        return _Stage("evaluate", version, deps, outs)

    yield _Stage("tasks", None, [plan("tasks")], [train_tasks.parent])
    yield _Stage("setup", None, [plan("setup")], [project.checkpoint(START)])
    yield evaluate(START)
    for name, parent in parents.items():
        rollouts, samples = project.rollouts(name), project.samples(name)
        origin = [train_tasks, identity(parent)]
        trained = [project.checkpoint(name), project.rounds(name)]
        yield _Stage("collect", name, [plan("collect", name), *origin], [rollouts])
        yield _Stage("adapt", name, [plan("adapt", name), rollouts], [samples])
        yield _Stage("train", name, [plan("train", name), *origin, samples], trained)
        yield evaluate(name)
    scores = [path for name in (START, *parents) for path in (project.score(name), identity(name))]
    deps = [plan("report"), project.tasks("test"), *scores]
    report = [project.report / name for name in (METRICS_FILE, DECISION_FILE, SUMMARY_FILE)]
    yield _Stage("report", None, deps, [project.test(START).parent, *report])
