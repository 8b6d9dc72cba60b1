"""Etude trains an LLM agent on its own tasks, and proves on held-out tasks that it improved."""

import importlib
from typing import TYPE_CHECKING

from etude.envs.interface import Step as Step
from etude.schema.errors import EtudeError as EtudeError
from etude.schema.errors import PolicyFailure as PolicyFailure
from etude.schema.resources import LLM as LLM
from etude.schema.resources import PromptTemplate as PromptTemplate
from etude.utils.signatures import rollout as rollout

if TYPE_CHECKING:
    from etude.api.dev import dev as dev
    from etude.api.load import load as load
    from etude.api.search import algorithm as algorithm
    from etude.api.tune import tune as tune
    from etude.data.dataset import Dataset as Dataset
    from etude.runner.api import Runner as Runner
    from etude.runner.tracing import emit_reward as emit_reward
    from etude.runner.tracing import trace as trace
    from etude.schema.records import Rollout as Rollout
    from etude.store.client import open_store as open_store
    from etude.store.types import Outcome as Outcome
    from etude.store.types import Rules as Rules
    from etude.store.types import StaleAttempt as StaleAttempt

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

if not TYPE_CHECKING:
    __all__ = ["LLM", "EtudeError", "PolicyFailure", "PromptTemplate", "Step", "rollout", *_HOMES]

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'etude' has no attribute '{name}'")
        return getattr(importlib.import_module(f"etude.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
