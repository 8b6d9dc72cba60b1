"""The flows' bodies. Each returns the state that its flow run ends in."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir
from typing import Any

from prefect import State
from prefect.artifacts import create_markdown_artifact
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, Failed

from etude.config.secrets import concealed
from etude.gate.decision import Decision
from etude.gate.promotion import champion_status
from etude.history.folder import History
from etude.pipeline.executors.dvc.regression import ChampionCheck
from etude.pipeline.executors.dvc.run import Run, driven_run
from etude.pipeline.flows.tasks import Tasks, logging_to_prefect
from etude.pipeline.surroundings import surroundings
from etude.schema.display import printable
from etude.schema.errors import EtudeError, ProjectBusy
from etude.schema.layout import CHAMPION, SUMMARY_FILE, Project

log = logging.getLogger(__name__)

_RETRY_SECONDS = (60, 300, 1800)
# Given the run, its tasks, and the summary to add paragraphs to.
_Body = Callable[[Run, Tasks, list[str]], State[Any]]


def run_pipeline(
    folder: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    versions: int | None = None,
    *,
    from_champion: bool = False,
    retry_seconds: Sequence[float] | None = None,
) -> State[Any]:
    """Runs each DVC stage as a task. `retry_seconds` has the pause before each retry of one."""

    def body(run: Run, tasks: Tasks, summary: list[str]) -> State[Any]:
        run.set_params(overrides or {}, versions)
        if run.find_champion() and from_champion:
            run.set_params({"start": CHAMPION, **(overrides or {})}, versions)
        has_changed = run.reproduce()
        project = Project()
        verdict = champion_status(History.of(project), Decision.read(project.report))
        report = (project.report / SUMMARY_FILE).read_text(encoding="utf-8")
        summary.append(f"```text\n{report.rstrip()}\n```")
        run.push()
        if run.tidy():
            run.push()  # dvc.lock now names the checkpoints without their optimizer states
        if run.stopped:
            return Completed(name="Stopped", message=f"{run.stopped} {verdict}")
        if not has_changed:
            return Completed(name="Unchanged", message=f"Nothing has changed. {verdict}")
        return Completed(message=verdict)

    return _drive(folder, body, retry_seconds)


def check_champion(
    folder: str | os.PathLike[str], *, retry_seconds: Sequence[float] | None = None
) -> State[Any]:
    """Evaluates the champion again, and fails if it has fallen."""

    def body(run: Run, tasks: Tasks, summary: list[str]) -> State[Any]:
        if not run.find_champion():
            return Completed(name="Skipped", message="There is no champion to check.")
        check = ChampionCheck(Project(), run.variables)
        try:
            tasks.perform("check", check.run)
        finally:
            if check.scores:
                summary.append(f"```json\n{json.dumps(check.scores, indent=2)}\n```")
        return Completed(message="The champion holds.")

    return _drive(folder, body, retry_seconds)


def _drive(
    folder: str | os.PathLike[str], body: _Body, retry_seconds: Sequence[float] | None
) -> State[Any]:
    tasks = Tasks(_RETRY_SECONDS if retry_seconds is None else retry_seconds)
    name, summary = f"the flow run {flow_run.flow_name}/{flow_run.name}", list[str]()
    try:
        with (
            chdir(folder),
            logging_to_prefect(),
            surroundings(),
            driven_run(Project(), name, tasks.perform, lambda line: log.info("%s", line)) as run,
        ):
            state = body(run, tasks, summary)
    except ProjectBusy as refusal:
        return Cancelled(name="Refused", message=str(refusal))
    except EtudeError as error:
        state = Failed(message=printable(concealed(str(error))))
    # Indented, so that an agent's error is shown as text and not as Markdown.
    ending = "\n".join(f"    {line}" for line in str(state.message).splitlines())
    paragraphs = [f"# {state.name}", ending, *summary, tasks.table()]
    create_markdown_artifact("\n\n".join(paragraphs), key="summary")
    return state
