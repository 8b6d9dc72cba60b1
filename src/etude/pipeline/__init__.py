"""The stages, as functions. `run_stage` is all that a project's own scripts call."""

from etude.pipeline.executors.dvc.script import run_stage

__all__ = ["run_stage"]
