"""`etude.dev`: a few rollouts with no training, and what they say about training."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from etude.algorithms.advantages import advantages
from etude.api.arguments import Arguments, Model, Overrides
from etude.collection.collector import RolloutCollector
from etude.collection.services import PolicySpec
from etude.config import environment
from etude.config.compose import Config
from etude.config.plans import AgentPlan
from etude.config.settings import Settings
from etude.data.dataset import Source
from etude.data.fields import to_task
from etude.engines.registry import sampler_of
from etude.engines.verl.keys import check_verl_keys
from etude.history.lookup import check_version
from etude.pipeline.checks import check_fields
from etude.pipeline.entrypoint import entrypoint
from etude.pipeline.preflight import Preflight
from etude.schema.errors import InvalidValue
from etude.schema.identity import derive_seed
from etude.schema.layout import START, Project
from etude.schema.records import Task, grouped, new_group, rollout_pattern
from etude.schema.resources import PromptTemplate, read_resources
from etude.schema.tables import read_transcripts
from etude.schema.text import printable
from etude.schema.transcripts import Transcript
from etude.training.samples import prefix_breaks

__fingerprint__ = False  # a script that holds an agent may call it, but no agent does


@dataclass(frozen=True)
class Tryout:
    """What `dev` found."""

    transcripts: list[Transcript] = field(repr=False)
    warnings: list[str]


def dev(
    agent: object,
    tasks: Source,
    *,
    judge: Callable[..., Any] | None = None,
    model: Model | None = None,
    auxiliary_models: Mapping[str, Model] | None = None,
    resources: Mapping[str, PromptTemplate] | None = None,
    hooks: Iterable[object] = (),
    n: int = 3,
    group_size: int = 4,
    config: Overrides | None = None,
) -> Tryout:
    """Runs the agent on the first `n` tasks as `tune` would, and prints what happened."""
    with entrypoint():
        if environment.role() == "runner":
            return Tryout([], [])
        arguments = Arguments("dev()", config)
        arguments.set_agent(agent, judge, hooks, resources)
        arguments.set_models(model, auxiliary_models)
        arguments.values["versions"] = {"v1": {"from": START}}
        rows = arguments.set_tasks("path", "tasks", tasks)
        with arguments.in_force():
            composed = arguments.compose()
            run = composed.settings
            pool = [to_task(row, run.data.fields, run.task.reads) for row in rows]
            return try_out(composed, Project(), pool, n, group_size, None)


def try_out(
    config: Config, project: Project, pool: list[Task], n: int, group_size: int, version: str | None
) -> Tryout:
    """Runs a few rollouts with a version, or with what v0 is or would be, and prints them."""
    if min(n, group_size) < 1:
        raise InvalidValue("the number of tasks and the group's size must be at least 1.")
    run = config.settings
    check_verl_keys(config, project.root)
    preflight = Preflight(project, config)
    check_fields(config, preflight.agent, {"train": pool})
    resources, model = preflight.resources, preflight.model
    checkpoint = check_version(project, version, model) if version else preflight.start
    plan = AgentPlan(
        hashes={},
        seed=run.seed,
        task=run.task.model_copy(update={"max_error_rate": 1.0}),
        model=model,
        sampler=sampler_of(run.sampler).fitting_here(model),
        runners=run.runners.model_copy(update={"name": "local", "max_attempts": 1}),
        auxiliary_models=run.auxiliary_models,
    )
    pattern, requested = rollout_pattern(version or START), []
    for number, task in enumerate(pool[:n], 1):
        seeds = (derive_seed(run.seed, "dev", number, member) for member in range(group_size))
        requested += new_group(pattern, task, str(number), seeds)
    own = {**resources, **(read_resources(checkpoint) if checkpoint else {})}
    decoding, agents = run.collect.decoding, run.collect.trained_agents
    explores = sampler_of(run.sampler).loads_weights
    sampling = run.collect.agent_sampling if explores else "reseeded"
    policy = PolicySpec(
        project.root, checkpoint, decoding, own, trained_agents=agents, sampling=sampling
    )
    with TemporaryDirectory() as folder:
        with RolloutCollector(plan, Path(folder, "store.db"), None) as collector:
            collector.run(requested, policy)
            collector.save(Path(folder))
        transcripts = read_transcripts(Path(folder))
    tryout = Tryout(transcripts, list(_warnings(transcripts, run)))
    print(printable("\n".join(_lines(tryout))))
    return tryout


def _lines(tryout: Tryout) -> Iterator[str]:
    groups = grouped(tryout.transcripts, "rollout.group_id")
    yield from (f"{group[0]}\n" for group in groups)
    for number, group in enumerate(groups, 1):
        rewards = ("none" if t.rollout.reward is None else f"{t.rollout.reward:g}" for t in group)
        yield f"Rewards for task {number}: {', '.join(rewards)}"
    yield from (f"Warning: {warning}" for warning in tryout.warnings)


def _warnings(transcripts: list[Transcript], run: Settings) -> Iterator[str]:
    rollouts = [transcript.rollout for transcript in transcripts]
    causes = Counter(r.error or "the agent returned None" for r in rollouts if r.reward is None)
    for cause, count in causes.most_common(3):
        yield f"{count} of {len(rollouts)} rollouts have no reward: {cause}"
    scored = Counter(rollout.group_id for rollout in rollouts if rollout.reward is not None)
    signal = advantages(rollouts)
    varied = {rollout.group_id for rollout in rollouts if signal.get(rollout.rollout_id)}
    if tied := [group for group, size in scored.items() if size > 1 and group not in varied]:
        yield (
            f"rewards tie on {len(tied)} of {len(scored)} tasks, and a tie teaches nothing. Try "
            "other tasks, a finer reward or a higher collect.temperature."
        )
    own = [[call for call in t.calls if not call.auxiliary] for t in transcripts]
    trainable = [[call for call in calls if call.trainable] for calls in own]
    if scored and not any(own):
        yield "the agent never called the model. Give its client llm.base_url and llm.api_key."
    elif scored and not any(trainable) and sampler_of(run.sampler).loads_weights:
        yield "no call can be trained on: all are at temperature 0 or miss collect.trained_agents."
    if breaks := sum(map(prefix_breaks, trainable)):
        yield (
            f"prefix breaks: {breaks}. A call's tokens did not go on from the last call's, because "
            "the agent or the chat template changed the history. Training stays exact, but each "
            "break makes another sample."
        )
    if cut := sum(call.finish_reason == "length" for calls in own for call in calls):
        yield f"replies cut off at their token limit: {cut}. See collect.max_tokens."
    yield (
        "training will run the agent, with its real tools, once per rollout: "
        f"{run.collect.tasks * run.collect.group_size} times in each step, many at once, and "
        "again in each evaluation. Make sure that they are safe to repeat."
    )
