"""One agent for every text environment."""

import asyncio
import json
import math
import random
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Annotated, Any, Literal, get_args

import openai
from pydantic import Field

from etude.agents.captions import RULES, Captioner, Episode, nearest, read_action, write_action
from etude.agents.client import connect
from etude.chat.openai_format import recorded_form
from etude.config.components import EXPERT
from etude.config.section import Count, NonNegative, Positive, Section, validated
from etude.engines.expert import DICTATION
from etude.envs.catalogue import environment_class
from etude.envs.interface import SimulatorError, Step
from etude.envs.simulator import Simulator
from etude.gateway.recording import STATE_HEADER
from etude.runner.tracing import emit_reward
from etude.schema.errors import InvalidCode, PolicyFailure
from etude.schema.identity import digest
from etude.schema.records import Json, Rollout, Split
from etude.schema.resources import LLM, PromptTemplate
from etude.utils.workers import WorkerPool


class Options(Section):
    environment: str
    settings: dict[str, Any] = Field(default_factory=dict)
    captioner: Captioner = "cot"
    prompt_type: Literal["chat", "single"] = "chat"
    history: Annotated[int, Field(ge=0)] | Literal["all"] = 2
    list_actions: bool = False
    snap: bool = False
    max_steps: Count = 50
    reward_scale: Positive = 1.0
    format_penalty: NonNegative = 0.1
    simulators: Count = 4


class _Costs:
    """Charges the steps that an episode skips, so that doing nothing never beats playing."""

    def __init__(self, scale: float, are_free: bool) -> None:
        self._scale, self._are_free = scale, are_free
        self._lowest, self._charged, self._skipped = 0.0, 0.0, 0
        self._last_action: str | None = None

    def see(self, action: str, step: Step) -> None:
        self._last_action = action
        # What the last step earns is the outcome, and no cost of a step.
        if not (step.done or self._are_free):
            self._lowest = min(self._lowest, self._scale * step.reward)

    def skip(self, steps: int) -> float:
        """What is owed by now, for these and for any whose cost was not known in time."""
        self._skipped += steps
        before, self._charged = self._charged, self._skipped * self._lowest
        return self._charged - before

    async def settle(self, left: int, last: Step, simulator: Simulator) -> float:
        """An unfinished episode that has met no cost takes one step more, to find out."""
        if (left or self._skipped) and not (self._lowest or last.done or self._are_free):
            # The model did not choose this step, so its failure is nobody's.
            with suppress(PolicyFailure, SimulatorError):
                action = self._last_action or next(iter(await simulator.acall("valid_actions")), "")
                self.see(action, step := await simulator.acall("step", action))
                if step.done:
                    return min(0.0, self._scale * step.reward)
        return self.skip(left)


class Player:
    def __init__(self, **options: object) -> None:
        self._options = chosen = validated(Options, options, "task.options")
        self._kind = environment_class(chosen.environment)
        if hasattr(self._kind, "check"):
            self._kind.check(**chosen.settings)
        self._pool = WorkerPool(lambda: Simulator(chosen.environment, chosen.settings))
        self.max_rollouts = chosen.simulators

    def close(self) -> None:
        self._pool.close()

    async def training_rollout(
        self, task: Json, llm: LLM, rollout: Rollout, prompt: PromptTemplate
    ) -> dict[str, float]:
        """Held-out rewards have no format penalty. On every split, a skipped step has its cost."""
        options, rewards, malformed, is_full = self._options, list[float](), 0, False
        penalty = options.format_penalty if rollout.split == "train" else 0.0
        costs = _Costs(options.reward_scale, getattr(self._kind, "steps_are_free", False))
        with self._pool.lease() as simulator:
            step: Step = await simulator.acall("reset", task)
            system = f"{prompt.format(**task)} {RULES[options.captioner]}".strip()
            episode = Episode(system, step.goal, [await self._shown(step.observation, simulator)])
            async with connect(llm) as client:
                while not step.done and len(episode.actions) < options.max_steps:
                    try:
                        reply = await self._ask(client, llm, episode, step, simulator)
                    except openai.BadRequestError as error:
                        # As a failure it would lose its metrics, and shed its penalties.
                        if not (is_full := error.code == "context_length_exceeded"):
                            raise
                        break
                    action, is_well_formed = read_action(reply, options.captioner)
                    earned, seen = -penalty * (not is_well_formed), RULES[options.captioner]
                    if action is not None:
                        if options.snap:
                            valid = await simulator.acall("valid_actions")
                            action = await asyncio.to_thread(nearest, action, valid)
                        step = await simulator.acall("step", action)
                        earned, seen = earned + options.reward_scale * step.reward, step.observation
                        costs.see(action, step)
                    else:
                        earned += costs.skip(1)
                        seen = f"{step.observation}\n\nThat was no action. {seen}"
                    if earned:
                        emit_reward(earned)
                    rewards.append(earned)
                    malformed += not is_well_formed
                    episode.replies.append(reply)
                    episode.actions.append(action or "(none)")
                    episode.observations.append(
                        "" if step.done else await self._shown(seen, simulator)
                    )
            steps = len(episode.actions)
            left = (options.max_steps - steps) * is_full
            if owed := await costs.settle(left, step, simulator):
                emit_reward(owed)
                rewards.append(owed)
        return {
            **step.metrics,
            # Rounded, or steps that share out a win might add up to just under it.
            "reward": round(math.fsum(rewards), 12),
            "success": float(step.won),
            "steps": steps,
            "well_formed": 1 - malformed / max(steps, 1),
            "out_of_steps": float(not step.done and not is_full),
            "out_of_context": float(is_full),
        }

    async def _shown(self, observation: str, simulator: Simulator) -> str:
        if not self._options.list_actions:
            return observation
        return f"{observation}\nValid actions: {'; '.join(await simulator.acall('valid_actions'))}"

    async def _ask(
        self,
        client: openai.AsyncOpenAI,
        llm: LLM,
        episode: Episode,
        step: Step,
        simulator: Simulator,
    ) -> Json:
        options, dictated = self._options, {}
        steps = None if options.history == "all" else options.history
        messages: list[Any] = (
            episode.as_chat() if options.prompt_type == "chat" else episode.as_single(steps)
        )
        if llm.model == EXPERT:
            if not hasattr(self._kind, "expert"):
                raise InvalidCode(f"the environment {options.environment} has no expert().")
            dictated[DICTATION] = write_action(await simulator.acall("expert"), options.captioner)
        completion = await client.chat.completions.create(
            model=llm.model,
            messages=messages,
            extra_body=dictated,
            extra_headers={STATE_HEADER: digest(step.observation)},
        )
        return recorded_form(completion.choices[0].message.model_dump())


# One simulator lists all the splits, and each is handed out once, so that none goes stale.
_unread: dict[str, dict[str, list[Json]]] = {}


def generate(split: Split, seed: int, options: Json) -> Iterator[Json]:
    """The environment's own split, in a seeded order."""
    chosen = validated(Options, options, "task.options")
    key = json.dumps([chosen.environment, chosen.settings])
    if split not in _unread.get(key, {}):
        _unread[key] = _tasks_of(chosen.environment, chosen.settings)
    tasks = _unread[key].pop(split)
    return iter(random.Random(seed).sample(tasks, len(tasks)))


def _tasks_of(environment: str, settings: Json) -> dict[str, list[Json]]:
    if not hasattr(environment_class(environment), "tasks"):
        raise InvalidCode(
            f"the environment {environment} has no tasks(). Add it, or set data.path."
        )
    with closing(Simulator(environment, settings)) as simulator:
        try:
            return {split: simulator.call("tasks", split) for split in get_args(Split)}
        except SimulatorError as error:
            raise InvalidCode(f"the environment {environment} failed: {error}") from None
