"""Real Ray nodes on loopback, each a process that a test may kill."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from etude.schema.processes import child_process
from tests.support.processes import free_port, wait_until

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class Cluster:
    def __init__(self, stack, folder, environment):
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self._stack, self._folder, self._port = stack, folder, free_port()
        self._environment = environment | QUIET | {"HOME": str(folder)}
        self.variables = QUIET | {"RAY_ADDRESS": f"127.0.0.1:{self._port}"}
        self.nodes = {}

    def add(self, name):
        """The first is the head. An agent finds its node's name in the variable NODE."""
        head = ["--head", f"--port={self._port}", "--include-dashboard=false"]
        head += [f"--temp-dir={self._folder}/ray"]
        role = [f"--address={self.variables['RAY_ADDRESS']}"] if self.nodes else head
        command = [Path(sys.executable).with_name("ray"), "start", "--block", *role]
        command += ["--num-cpus=2", "--object-store-memory=80000000"]
        environment = self._environment | {"NODE": name, "PYTHONUNBUFFERED": "1"}
        with (log := self._folder / f"{name}.log").open("w") as file:
            options = {"cwd": self._folder, "stdout": file, "stderr": subprocess.STDOUT}
            node = self._stack.enter_context(child_process(command, env=environment, **options))
        self.nodes[name] = node
        self._stack.callback(self.kill, name)
        wait_until(lambda: "runtime started" in log.read_text() or node.poll() is not None, 300)
        assert node.poll() is None, log.read_text()

    def kill(self, name):
        if (node := self.nodes[name]).poll() is None:
            for process in [*psutil.Process(node.pid).children(recursive=True), node]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            node.wait()


@pytest.fixture
def cluster(project):
    # A short path, since Ray puts sockets under it.
    folder = Path(tempfile.mkdtemp())
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        made = Cluster(stack, folder, project.environment())
        for name in ("head", "worker"):
            made.add(name)
        yield made
