"""A project whose agent takes orders, and whose webhook is listened to."""

import copy
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from etude.history.folder import History
from etude.schema.layout import Project
from etude.utils.processes import child_process
from tests.support.processes import wait_until, words_in
from tests.support.projects import REPOSITORY, ProbeProject

PATIENCE = 600  # seconds; it only keeps a failure from hanging


class OrderedProject(ProbeProject):
    def __init__(self, root, model, webhook):
        super().__init__(root, model)
        self.history, self._webhook = History.of(self.files), webhook
        shutil.copy(REPOSITORY / "prefect.yaml", root)
        shutil.copy(Path(__file__).with_name("obedient_agent.py"), root)
        self.set(
            task={"agent": "obedient_agent.py:solve", "generator": "obedient_agent.py:generate"},
            collect={"group_size": 16},
            train={"lr": 0.01, "epochs": 2},
            evaluate={"test_tasks": 40},
            runners={"max_attempts": 1},
            gate={"webhook": webhook.url},
        )

    def clone(self, root):
        """A git clone, with the last run's dvc.lock."""
        self.command("git", "add", "dvc.lock")
        self.command("git", "commit", "--quiet", "--allow-empty", "--message", "A run")
        self.command("git", "clone", "--quiet", ".", root)
        clone = copy.copy(self)
        clone.root, clone.files, clone.history = root, Project(root), History.of(Project(root))
        return clone

    @contextmanager
    def ordered(self, order):
        self.files.runs.mkdir(exist_ok=True)
        (self.files.runs / "hanging").unlink(missing_ok=True)
        (path := self.files.runs / "order").write_text(order)
        try:
            yield
        finally:
            path.unlink()

    def hanging(self):
        """The ids of the stage that hangs, of its parent and of its agent's tool."""
        return wait_until(lambda: words_in(self.files.runs / "hanging"), PATIENCE)

    def take_failures(self):
        posts, self._webhook.posts[:] = list(self._webhook.posts), []
        return [post["text"] for post in posts if post["event"] == "failed"]

    @contextmanager
    def in_background(self, *command, **environment):
        """Its output is shown if a test fails."""
        options = {"cwd": self.root, "stdin": subprocess.DEVNULL}
        with child_process(command, env=self.environment(**environment), **options) as process:
            yield process


def stages_run(output):
    return re.findall(r"^Running stage '(.+)':", output, flags=re.MULTILINE)
