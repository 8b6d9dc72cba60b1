"""Real Ray nodes on loopback, each a process that a test may kill."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from etude.utils.processes import child_process
from tests.support.processes import free_port, wait_until

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


class Cluster:
    def __init__(self, stack, folder, hidden):
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self._stack, self._folder, self._port = stack, folder, free_port()
        hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]
        may_hide = shutil.which("unshare") and not subprocess.run([*hiding, "true"]).returncode
        self._hiding = hiding if may_hide else []
        self.variables = QUIET | {"RAY_ADDRESS": f"127.0.0.2:{self._port}"}
        self.nodes = {}

    def add(self, name):
        """The first is the head. What runs on a node finds its name in the variable NODE."""
        head = ["--head", f"--port={self._port}", "--include-dashboard=false"]
        head += [f"--temp-dir={self._folder}/ray", f"--ray-client-server-port={free_port()}"]
        role = [f"--address={self.variables['RAY_ADDRESS']}"] if self.nodes else head
        command = [*self._hiding, Path(sys.executable).with_name("ray"), "start", "--block", *role]
        # Given 127.0.0.1, Ray would look for the machine's outer address in its place.
        command += [f"--node-ip-address=127.0.0.{2 + len(self.nodes)}"]
        command += ["--num-cpus=2", "--object-store-memory=200000000"]
        command += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        own = {"NODE": name, "HOME": str(self._folder), "PYTHONUNBUFFERED": "1"}
        own["TMPDIR"] = own["HOME"]
        with (log := self._folder / f"{name}.log").open("w") as file:
            options = {"cwd": self._folder, "stdout": file, "stderr": subprocess.STDOUT}
            started = child_process(command, env=os.environ | QUIET | own, **options)
            node = self.nodes[name] = self._stack.enter_context(started)
        self._stack.callback(self.kill, name)
        wait_until(lambda: "runtime started" in log.read_text() or node.poll() is not None, 300)
        assert node.poll() is None, log.read_text()

    def processes(self, name, holding=""):
        """Those of a node whose command line holds this text."""
        found = []
        for process in psutil.Process(self.nodes[name].pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [process] if holding in " ".join(process.cmdline()) else []
        return found

    def kill(self, name):
        if (node := self.nodes[name]).poll() is None:
            for process in [*self.processes(name), node]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            node.wait()


@contextmanager
def two_nodes(hidden):
    """They cannot see the folder `hidden`, where this user may arrange that."""
    # A short path, since Ray puts sockets under it.
    folder = Path(tempfile.mkdtemp())
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        cluster = Cluster(stack, folder, hidden)
        for name in ("head", "worker"):
            cluster.add(name)
        yield cluster
