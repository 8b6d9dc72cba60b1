"""Etude trains an LLM agent on its own tasks, and proves on held-out tasks that it improved."""

import importlib
from typing import TYPE_CHECKING

from etude.envs.interface import Step
from etude.rollouts.agent.signatures import rollout
from etude.schema.errors import EtudeError, PolicyFailure
from etude.schema.resources import LLM, PromptTemplate

if TYPE_CHECKING:
    from etude.data.dataset import Dataset
    from etude.pipeline.dev import dev
    from etude.pipeline.load import load
    from etude.pipeline.tune import tune
    from etude.rollouts.runner.api import Runner
    from etude.rollouts.search.api import algorithm
    from etude.rollouts.store.client import open_store
    from etude.rollouts.store.types import Outcome, Rules, StaleAttempt
    from etude.rollouts.tracing import emit_reward, trace
    from etude.schema.records import Rollout

# Imported at first use, so that `import etude` in an agent costs next to nothing.
_HOMES = {
    "Dataset": "data.dataset",
    "Outcome": "rollouts.store.types",
    "Rollout": "schema.records",
    "StaleAttempt": "rollouts.store.types",
    "Rules": "rollouts.store.types",
    "Runner": "rollouts.runner.api",
    "algorithm": "rollouts.search.api",
    "dev": "pipeline.dev",
    "emit_reward": "rollouts.tracing",
    "load": "pipeline.load",
    "open_store": "rollouts.store.client",
    "trace": "rollouts.tracing",
    "tune": "pipeline.tune",
}

__all__ = [
    "LLM",
    "Dataset",
    "EtudeError",
    "Outcome",
    "PolicyFailure",
    "PromptTemplate",
    "Rollout",
    "Rules",
    "Runner",
    "StaleAttempt",
    "Step",
    "algorithm",
    "dev",
    "emit_reward",
    "load",
    "open_store",
    "rollout",
    "trace",
    "tune",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'etude' has no attribute '{name}'")
        return getattr(importlib.import_module(f"etude.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
