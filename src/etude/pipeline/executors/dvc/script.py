"""What surrounds a stage when it runs as a process."""

import atexit
import gc
import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from etude.pipeline.claim import claim_for_dvc, is_driven
from etude.runner.agent.exits import no_early_success
from etude.schema.errors import EtudeError, OutOfBudget, explain_full_disk
from etude.schema.layout import Project
from etude.storage.results import logged
from etude.utils.work import exclusive

if TYPE_CHECKING:
    pass
from etude.pipeline.surroundings import (
    INTERRUPTED,
    announcing_failure,
    user_facing,
)


def run_stage(stage: str, *arguments: str) -> None:
    """Runs a stage of the project in the current folder; the per-version ones take its name."""
    # Importing torch and Transformers makes millions of lasting objects. Searching them for
    # cycles, as often as Python does by default and again at exit, takes seconds.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Python searches the script's folder first, where evaluate.py hides the package `evaluate`.
    if Path(sys.path[0]).name == "stages":
        del sys.path[0]
    project = Project()
    with user_facing():
        if is_driven(project):
            _run_for_driver(project, stage, *arguments)
        else:
            _run_alone(project, stage, *arguments)


def _run_for_driver(project: Project, stage: str, *arguments: str) -> None:
    """The driver reports how it ended, and goes on to the gate if the budget is used up."""
    from etude.config.compose import compose
    from etude.pipeline.executors.dvc.handover import leave_failure, take_params

    try:
        with explain_full_disk(), exclusive(project):
            config = [compose(project.root, take_params(project))] if stage == "plan" else []
            _call_within_budget(project, stage, *arguments, *config)
    except EtudeError as error:
        try:
            leave_failure(project, error)
        except OSError:
            raise error from None
        raise SystemExit(error.exit_status) from None
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None


def _run_alone(project: Project, stage: str, *arguments: str) -> None:
    from etude.pipeline.executors.dvc.handover import forget_params

    claim_for_dvc(project)
    with exclusive(project), announcing_failure(project):
        try:
            _call_within_budget(project, stage, *arguments)
        except OutOfBudget as reason:
            _call(project, "report")
            _call(project, "track")
            # The stage must still fail, or DVC would take it for done.
            raise OutOfBudget(
                f"{reason} What was finished is gated, and the same command goes on. DVC has not "
                "recorded this decision, so it cannot push it yet; under `etude run` it would have."
            ) from None
        if stage == "plan":
            forget_params(project)


def _call_within_budget(project: Project, stage: str, *arguments: object) -> None:
    name = "@".join([stage, *(part for part in arguments if isinstance(part, str))])
    try:
        with logged(project, name):
            _call(project, stage, *arguments)
    except OutOfBudget as reason:
        from etude.pipeline.shorten import shorten

        shorten(project, str(arguments[0]), str(reason))
        raise


def _call(project: Project, stage: str, *arguments: object) -> None:
    # Here too, so that the driver and the webhook hear of it.
    with no_early_success():
        getattr(importlib.import_module(f"etude.pipeline.stages.{stage}"), stage)(
            project, *arguments
        )
