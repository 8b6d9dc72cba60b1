"""Etude trains an LLM agent on its own tasks, and proves on held-out tasks that it improved."""

import importlib
from typing import TYPE_CHECKING

from etude.envs.interface import Step
from etude.schema.errors import EtudeError, PolicyFailure
from etude.schema.resources import LLM, PromptTemplate
from etude.utils.signatures import rollout

if TYPE_CHECKING:
    from etude.api.dev import dev
    from etude.api.load import load
    from etude.api.search import algorithm
    from etude.api.tune import tune
    from etude.data.dataset import Dataset
    from etude.runner.api import Runner
    from etude.runner.tracing import emit_reward, trace
    from etude.schema.records import Rollout
    from etude.store.client import open_store
    from etude.store.types import Outcome, Rules, StaleAttempt

# Imported at first use, so that `import etude` in an agent costs next to nothing.
_HOMES = {
    "Dataset": "data.dataset",
    "Outcome": "store.types",
    "Rollout": "schema.records",
    "StaleAttempt": "store.types",
    "Rules": "store.types",
    "Runner": "runner.api",
    "algorithm": "api.search",
    "dev": "api.dev",
    "emit_reward": "runner.tracing",
    "load": "api.load",
    "open_store": "store.client",
    "trace": "runner.tracing",
    "tune": "api.tune",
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
