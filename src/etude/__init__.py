"""Etude trains an LLM agent on its own tasks, and proves on held-out tasks that it improved."""

from etude.pipeline.load import load
from etude.rollouts.agent import LLM, rollout
from etude.schema.errors import EtudeError, PolicyFailure

__all__ = ["LLM", "EtudeError", "PolicyFailure", "load", "rollout"]
