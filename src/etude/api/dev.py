"""`etude.dev`: a few rollouts with no training, and what they say about training."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from etude.algorithms.advantages import advantages
from etude.api.arguments import Arguments, Model, Overrides
from etude.chat.thinking import is_cut_off_thinking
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
from etude.schema.records import Call, Task, grouped, new_group, rollout_pattern
from etude.schema.resources import PromptTemplate, is_trained_agent, read_resources
from etude.schema.tables import read_transcripts
from etude.schema.text import printable
from etude.schema.transcripts import Transcript, labelled_texts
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
    for cause, count in causes.most_common():
        yield f"{count} of {len(rollouts)} rollouts have no reward: {cause}"
    failures = Counter(r.error for r in rollouts if r.status.is_policy_failure)
    for failure, count in failures.most_common():
        yield f"{count} of {len(rollouts)} rollouts score task.failure_reward: {failure}"
    own = [[call for call in t.calls if not call.auxiliary] for t in transcripts]
    trainable = [[call for call in calls if call.trainable] for calls in own]
    scored = Counter(rollout.group_id for rollout in rollouts if rollout.reward is not None)
    signal = advantages(rollouts)
    varied = {rollout.group_id for rollout in rollouts if signal.get(rollout.rollout_id)}
    if tied := [group for group, size in scored.items() if size > 1 and group not in varied]:
        hint = _against_ties([t for t in transcripts if t.rollout.group_id in tied], run)
        share = f"{len(tied)} of {len(scored)}"
        yield f"rewards tie on {share} tasks, and a tie teaches nothing. {hint}"
    if scored and not any(own):
        yield (
            "the agent never called the model. One that takes `llm` must give its client "
            "llm.base_url and llm.api_key. Any other must call OpenAI's or Anthropic's API, from "
            "its own process."
        )
    elif scored and not any(trainable) and sampler_of(run.sampler).loads_weights:
        reasons = {_why_untrained(call, run) for calls in own for call in calls}
        yield f"no call can be trained on: {'; '.join(sorted(reasons))}."
    if breaks := sum(map(prefix_breaks, trainable)):
        yield (
            f"prefix breaks: {breaks}. A call's tokens did not go on from the last call's, because "
            "the agent or the chat template changed the history. Training stays exact, but each "
            "break makes another sample."
        )
    cut = [call for calls in own for call in calls if call.finish_reason == "length"]
    causes_of_cuts = Counter((is_cut_off_thinking(c), _against_cutting(c, run)) for c in cut)
    for (was_thinking, hint), count in causes_of_cuts.items():
        if was_thinking:
            yield (
                f"replies cut off while the model was thinking, and so with no answer: {count}. "
                f"{hint} Evaluation needs the same room. Or set model.enable_thinking to false."
            )
        else:
            yield f"replies cut off at their token limit: {count}. {hint}"
    yield (
        "training will run the agent, with its real tools, once per rollout: "
        f"{run.collect.tasks * run.collect.group_size} times in each step, many at once, and "
        "again in each evaluation. Make sure that they are safe to repeat."
    )


def _against_ties(tied: list[Transcript], run: Settings) -> str:
    calls = [call for transcript in tied for call in transcript.calls if not call.auxiliary]
    if all(transcript.rollout.status.is_policy_failure for transcript in tied):
        return "All of them failed, so start from the cause."
    replies = {
        (t.rollout.group_id, *(text for c in t.calls for text in labelled_texts(c.response, "")))
        for t in tied
    }
    if not calls or len(replies) > len({transcript.rollout.group_id for transcript in tied}):
        return "Try other tasks, a finer reward or a higher collect.group_size."
    if run.collect.override_sampling and sampler_of(run.sampler).loads_weights:
        return "The replies are the same: try a higher collect.temperature, or other tasks."
    if all(call.temperature == run.collect.temperature for call in calls):
        return "The replies are the same: raise collect.temperature, and any that the agent sets."
    overriding = ", or set collect.override_sampling" * sampler_of(run.sampler).loads_weights
    return f"The replies are the same: raise the agent's own temperature{overriding}."


def _why_untrained(call: Call, run: Settings) -> str:
    if not is_trained_agent(call.agent, run.collect.trained_agents):
        return f"collect.trained_agents does not match '{call.agent or ''}'"
    if not call.temperature:
        return "the agent asks for temperature 0, which collect.override_sampling would replace"
    if call.completion_ids and not any(call.chosen):
        return "its schema allows one reply alone"
    return "the agent did not wait for its reply"


def _against_cutting(call: Call, run: Settings) -> str:
    """Names the limit that a reply reached."""
    if call.prompt_tokens + call.completion_tokens >= run.model.max_model_len:
        return "Raise model.max_model_len."
    if (limit := call.sampling.get("max_tokens")) not in (None, run.collect.max_tokens):
        return f"The agent asks for at most {limit} tokens: raise that in its code."
    return "Raise collect.max_tokens, and the agent's own limit if it has one."
