"""Puts the model, the gateway and the runners to work on a store's queue."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from fastapi import FastAPI

from etude.config.algorithm import EXPERT
from etude.pipeline.budget import Budget
from etude.pipeline.cluster.fleet import Fleet, fleet
from etude.pipeline.crew import load_crew
from etude.pipeline.hosting import hosted
from etude.pipeline.models import auxiliary_models, open_model
from etude.pipeline.plans import AgentPlan
from etude.rollouts.gateway.dictation import DictatedModel
from etude.rollouts.gateway.model import Model
from etude.rollouts.gateway.recording import Gateway
from etude.rollouts.runner.shift import Shift
from etude.rollouts.store.interface import Store
from etude.rollouts.store.types import Rules
from etude.schema.memory import Memory
from etude.schema.resources import Resource
from etude.schema.sampling import Decoding


@dataclass(frozen=True)
class Policy:
    """What the agent runs with."""

    root: Path
    checkpoint: Path | None  # None is the base model
    decoding: Decoding
    resources: dict[str, Resource]
    for_training: bool = False
    trained_agents: str | None = None
    teacher: str | None = None  # who answers in the model's place
    memory: Memory | None = None  # whose tips the model is shown


@dataclass
class Staff:
    store: Store
    queue: str
    rules: Rules
    shift: Shift | Fleet | None
    address: str  # the gateway's
    at_once: int
    model: Model
    _renew_at: float = 0.0

    @property
    def host(self) -> str:
        return str(urlsplit(self.address).hostname)

    def tend(self) -> None:
        """Must be called often. It keeps the queue open, and raises what stopped the runners."""
        if time.monotonic() >= self._renew_at:
            self.store.configure(self.rules, self.queue)
            self._renew_at = time.monotonic() + self.rules.unresponsive_seconds / 4
        if self.shift:
            self.shift.check()


@contextmanager
def staffed(
    plan: AgentPlan,
    policy: Policy,
    store: Store,
    queue: str,
    budget: Budget | None,
    add_routes: Callable[[FastAPI, Gateway], None] | None = None,
) -> Iterator[Staff]:
    runners = plan.runners
    crew = load_crew(plan.task, runners, policy.root) if runners.name == "local" else None
    ray_token = secrets.token_urlsafe() if runners.name == "ray" else None
    helpers = auxiliary_models(plan.auxiliary_models)
    with ExitStack() as stack:
        if crew:
            stack.callback(crew.program.close)
        if budget:
            budget.check()
            helpers = budget.metered(helpers)
            stack.callback(budget.save)
        model: Model = DictatedModel()
        if policy.teacher != EXPERT:
            where = (policy.decoding, policy.root, policy.checkpoint)
            opened = open_model(
                plan.model,
                plan.sampler,
                *where,
                for_training=policy.for_training,
                memory=policy.memory,
            )
            model = stack.enter_context(opened)
        if budget and policy.teacher:
            model = budget.metered({policy.teacher: model})[policy.teacher]
        gateway = Gateway(store, queue, model, helpers, policy.trained_agents)
        address = stack.enter_context(hosted(gateway, runners, add_routes, ray_token))
        rules = Rules(
            runners.timeout_seconds,
            runners.unresponsive_seconds,
            runners.max_attempts,
            plan.task.failure_reward,
            gateway=address if crew or store.url else "",
            # A call that names an auxiliary model is not the policy's.
            model=f"{model.name}-as-policy" if model.name in helpers else model.name,
            auxiliary_models=tuple(helpers),
            agent_hash=plan.hashes.get("agent"),
        )
        store.configure(rules, queue)
        shift: Shift | Fleet | None = None
        at_once = 1
        if crew:
            shift, at_once = stack.enter_context(Shift(crew, store, queue)), crew.at_once
        elif ray_token:
            actors = stack.enter_context(fleet(plan, policy.root, address, queue, ray_token))
            shift, at_once = actors, actors.at_once
        yield Staff(store, queue, rules, shift, address, at_once, model)
