"""One run of the DVC pipeline, as `etude run` and the flows drive it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Literal

from etude.collection.budget import end_budget
from etude.config.compose import compose
from etude.config.layers import read_layer
from etude.config.settings import Settings
from etude.history.backup import is_in_dvc_lock, merge_backup
from etude.history.folder import History
from etude.pipeline.claim import claimed
from etude.pipeline.executors.dvc.handover import leave_params
from etude.pipeline.executors.dvc.overrides import PARAMS_FILE, changed_params
from etude.pipeline.executors.dvc.process import Dvc
from etude.pipeline.executors.dvc.saving import save_params
from etude.pipeline.surroundings import announcing_failure
from etude.schema.errors import NotFound, Outage, OutOfBudget
from etude.schema.layout import Project

Result = Literal["done", "cached", "stopped"]
# Does a named step. A flow makes it a task, and may try it several times.
Perform = Callable[[str, Callable[[], Result]], Result]


@contextmanager
def driven_run(
    project: Project,
    driver: str,
    perform: Perform = lambda _, step: step(),
    on_line: Callable[[str], object] | None = None,
) -> Iterator["Run"]:
    for name in (PARAMS_FILE, "dvc.yaml"):
        if not (path := project.root / name).exists():
            raise NotFound(f"{path} does not exist. Run this in the project's folder.")
    with (
        claimed(project, driver) as variables,
        closing(Dvc(project, driver, variables, on_line)) as dvc,
    ):
        run = Run(project, dvc, perform, variables)
        with announcing_failure(project, lambda: run.settings.gate if run.settings else None):
            yield run


class Run:
    def __init__(
        self, project: Project, dvc: Dvc, perform: Perform, variables: dict[str, str]
    ) -> None:
        self._project, self._dvc, self._perform = project, dvc, perform
        self.variables = variables  # with which a child process may use the project
        self.stopped: str | None = None  # why, if a budget ended it
        self.settings: Settings | None = None

    def set_params(
        self, overrides: Mapping[str, Any], versions: int | None, *, save: bool = False
    ) -> None:
        root = self._project.root
        params = changed_params(root, overrides, versions)
        # DVC reads the versions before `plan` does, and explains their mistakes less well.
        self.settings = compose(root, params).settings
        if save:
            save_params(root / PARAMS_FILE, params.values)
            params = read_layer(root / PARAMS_FILE)
        leave_params(self._project, params)

    def find_champion(self) -> bool:
        """Whether there is one. A new clone takes the last run's results from the remote."""
        project, history = self._project, History.of(self._project)
        is_new = not (history.events() or project.history_backup.exists())
        if is_new and is_in_dvc_lock(project) and self._dvc.ask("has_remote"):
            self._perform("pull", self._pull)
        merge_backup(history, project.history_backup)
        return history.champion is not None

    def reproduce(self) -> bool:
        """Whether any stage but `plan` had to run."""
        stages, results = self._dvc.ask("stages"), {}
        while stages:
            name = stages.pop(0)
            results[name] = self._perform(name, partial(self._reproduce, name))
            if results[name] == "stopped":
                stages = stages[stages.index("report") :]
        end_budget(self._project)
        return any(result != "cached" for name, result in results.items() if name != "plan")

    def push(self) -> None:
        if self._dvc.ask("has_remote"):
            self._perform("push", self._push)

    def tidy(self) -> bool:
        """Whether `keep` asked for it."""
        if keep := self.settings and self.settings.keep:
            self._dvc.close()
            self._perform("gc", partial(self._collect_garbage, keep))
        return bool(keep)

    def _reproduce(self, name: str) -> Result:
        try:
            return "done" if self._dvc.ask("reproduce", name) else "cached"
        except OutOfBudget as reason:
            self.stopped = f"Stopped in {name}: {reason}"
            return "stopped"

    def _pull(self) -> Result:
        # Whatever else the remote lacks can be made again.
        self._dvc.ask("command", "pull", "--allow-missing")
        if not self._project.history_backup.exists():
            raise Outage(
                "`dvc pull` did not bring runs/_history, which holds the champion. Fix the "
                "remote, or run `dvc push` where dvc.lock was made. To begin anew, delete dvc.lock."
            )
        return "done"

    def _push(self) -> Result:
        if self._dvc.ask("command", "push"):
            raise Outage("`dvc push` failed. The results are kept here for the next push.")
        return "done"

    def _collect_garbage(self, keep: int) -> Result:
        from etude.pipeline.gc import collect_garbage

        collect_garbage(self._project, keep)
        return "done"
