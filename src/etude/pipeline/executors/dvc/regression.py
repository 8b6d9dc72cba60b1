"""`etude eval champion --check` as a step of a run, in a process that cannot outlast it."""

import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Mapping

from etude.pipeline.executors.dvc.process import environment_for_stages
from etude.pipeline.executors.dvc.run import Result
from etude.schema.errors import (
    CheckFailed,
    InputError,
    Killed,
    OutOfBudget,
    ProjectBusy,
    TransientError,
)
from etude.schema.layout import CHAMPION, Project
from etude.schema.records import Json
from etude.utils.processes import child_process, how_it_ended

log = logging.getLogger(__name__)

_ETUDE = (sys.executable, "-P", "-c", "from etude.cli.main import main; main()")
_KINDS = (InputError, OutOfBudget, TransientError, ProjectBusy)


class ChampionCheck:
    def __init__(self, project: Project, variables: Mapping[str, str]) -> None:
        self._project, self._variables = project, variables
        self.scores: Json = {}

    def run(self) -> Result:
        message: list[str] = []
        with (
            tempfile.TemporaryFile("w+", encoding="utf-8") as output,
            child_process(
                [*_ETUDE, "eval", CHAMPION, "--check"],
                cwd=self._project.root,
                env=environment_for_stages(self._project) | dict(self._variables),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
            ) as process,
        ):
            for written in process.stderr or ():
                line = written.decode(errors="replace").rstrip().rpartition("\r")[2]
                if message or line.startswith("etude: "):
                    message.append(line.removeprefix("etude: "))
                elif line:
                    log.info("%s", line)
            status = process.wait()
            output.seek(0)
            self.scores = _last_object(output.read())
        ending = f"`etude eval` {how_it_ended(status)}."
        if status < 0:
            raise Killed(ending)
        if status:
            kind = next((kind for kind in _KINDS if kind.exit_status == status), CheckFailed)
            raise kind("\n".join(message) or ending)
        return "done"


def _last_object(output: str) -> Json:
    """The agent may have printed before it."""
    try:
        return dict(json.loads("{\n" + f"\n{output}".rpartition("\n{\n")[2]))
    except ValueError:
        return {}
