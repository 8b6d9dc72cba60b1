"""Gathers what a version learns from: the model's rollouts, a teacher's, a file or a search."""

import inspect
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from etude.algorithms import grpo
from etude.collection.budget import Budget
from etude.collection.collector import RolloutCollector, open_collector
from etude.collection.record import record
from etude.collection.services import Policy
from etude.collection.sources.search import search
from etude.collection.sources.tips import TipGenerator
from etude.collection.sources.written import record_file, retell
from etude.config.plans import CollectPlan
from etude.config.references import resolve_function
from etude.data.splits import draw
from etude.schema.files import write_json
from etude.schema.identity import derive_seed, digest
from etude.schema.layout import SHOWN_FILE, Project
from etude.schema.memory import Memory
from etude.schema.records import Rollout, Task
from etude.schema.resources import read_resources, to_json
from etude.schema.rewards import failures_last
from etude.schema.tables import TASKS
from etude.schema.version import Version

log = logging.getLogger(__name__)


def collect_round(
    project: Project,
    plan: CollectPlan,
    checkpoint: Path,
    name: str,
    round_number: int,
    work: Path,
    out: Path,
    collector: RolloutCollector | None = None,
) -> None:
    """The tasks and the seeds follow from the checkpoint's cursor, never from a name."""
    algorithm, cursor = plan.algorithm, Version.read(checkpoint).cursor
    pattern = pattern_of(plan, checkpoint, name, round_number)
    if algorithm.file and plan.data:
        record_file(project, algorithm.file, plan.data, algorithm.name, plan.model, pattern, out)
        return
    debrief = TipGenerator(plan, checkpoint, out) if algorithm.name == "empo2" else None
    policy = policy_of(plan, project.root, checkpoint, debrief.shown if debrief else None)
    pool, store_path = list(TASKS.read(project.tasks("train"))), work / f"round-{round_number}.db"
    if algorithm.searches:
        tasks = draw(pool, pattern.seed, 0, len(pool))
        search(plan, policy, tasks, pattern, store_path=store_path, out=out, budget=Budget(project))
        if algorithm.function:
            # It may write a task into a prompt without ever running it.
            takes = inspect.signature(resolve_function(algorithm.function, project.root)).parameters
            shown = tasks if "tasks" in takes else tasks[: algorithm.held_out_tasks]
            write_json(out / SHOWN_FILE, {"tasks": [task.task_id for task in shown]})
        return

    def requests(draws: int) -> list[Rollout]:
        return requests_of(plan, pool, pattern, range(cursor, cursor + draws * plan.collect.tasks))

    more = _until_signal(plan, requests, project.root) if algorithm.groups_with_signal else None
    with (
        nullcontext(collector)
        if collector
        else open_collector(plan, store_path, Budget(project)) as at
    ):
        rollouts = record(at, requests(1), policy, out, more=more, debrief=debrief)
    if algorithm.teacher:
        retell(out, plan.model, plan.collect.trained_agents, project.root)
    comment_on(rollouts)


def pattern_of(plan: CollectPlan, checkpoint: Path, name: str, round_number: int) -> Rollout:
    """What all a round's rollouts have in common. Its id is that of who answers, and how."""
    version, teacher = Version.read(checkpoint), plan.algorithm.teacher
    resources = to_json(read_resources(checkpoint))
    return Rollout(
        rollout_id=digest(plan.seed, teacher or version.weights_id, resources, version.cursor),
        task_id="",
        group_id="",
        version=teacher or name,
        split="train",
        round=round_number,
        seed=derive_seed(plan.seed, "search", version.cursor),
        task={},
    )


def policy_of(
    plan: CollectPlan, root: Path, checkpoint: Path, memory: Memory | None = None
) -> Policy:
    return Policy(
        root,
        None if plan.algorithm.teacher else checkpoint,
        plan.decoding.decoding,
        read_resources(checkpoint),
        for_training=plan.algorithm.samples_itself,
        trained_agents=plan.collect.trained_agents,
        teacher=plan.algorithm.teacher,
        memory=memory,
    )


def requests_of(
    plan: CollectPlan, pool: list[Task], pattern: Rollout, positions: range
) -> list[Rollout]:
    """A group of rollouts for each of these places in the series of training tasks."""
    tasks = draw(pool, plan.seed, positions.start, len(positions))
    return [
        replace(
            pattern,
            rollout_id=f"{group_id}-{member}",
            task_id=task.task_id,
            group_id=group_id,
            seed=derive_seed(plan.seed, "train", position, member),
            task=task.fields,
        )
        for position, task in zip(positions, tasks, strict=True)
        for group_id in [digest(pattern.rollout_id, position, task.task_id)]
        for member in range(plan.collect.group_size)
    ]


def _until_signal(
    plan: CollectPlan, requests: Callable[[int], list[Rollout]], root: Path
) -> Callable[[list[Rollout]], list[Rollout]]:
    algorithm, size = plan.algorithm, plan.collect.tasks * plan.collect.group_size
    estimate = grpo.estimator(algorithm.advantage, root)

    def more(ended: list[Rollout]) -> list[Rollout]:
        draws, is_partial = divmod(len(ended), size)
        found = sum(any(estimate(group)) for group in grpo.groups_of(ended))
        wanted = algorithm.groups_with_signal or 0
        if found < wanted and draws == algorithm.max_draws:
            log.warning(
                "Warning: only %d groups have signal after algorithm.max_draws (%d).", found, draws
            )
        elif found < wanted or is_partial:
            log.info("%d groups have signal, of the %d wanted. Drawing more tasks.", found, wanted)
            return requests(draws + 1)
        return ended

    return more


def comment_on(rollouts: list[Rollout]) -> None:
    if rewards := grpo.rewards_of(failures_last(rollouts)):
        log.info("Mean reward of %d scored rollouts: %.3f.", len(rewards), fmean(rewards))
