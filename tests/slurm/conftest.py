"""A real SLURM of one node, whose daemons and files are the tests' own. It takes root."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from etude.utils.processes import child_process
from tests.support.processes import free_port, wait_until

CONFIG = """
ClusterName=etude
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=60
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@pytest.fixture(scope="session", autouse=True)
def slurm():
    assert os.geteuid() == 0 and shutil.which("slurmctld"), "run as root, with slurm-wlm installed"
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    assert up == {"lo"}, "SLURM listens on every address, so use `make test-slurm`"
    # SLURM resolves no name on a machine whose only address is 127.0.0.1.
    subprocess.run(["ip", "address", "replace", "127.0.0.2/8", "dev", "lo"], check=True)
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        (folder := Path(stack.enter_context(tempfile.TemporaryDirectory()))).chmod(0o755)
        names = {"host": socket.gethostname().split(".")[0], "ports": [free_port(), free_port()]}
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, **names))
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o400)
        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munge = ["munged", "-F", "--force", *(f"--{k}={folder / v}" for k, v in files.items())]
        stack.enter_context(child_process(munge))
        wait_until((folder / "munge").exists)
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(child_process([daemon, "-D"]))
        state = ["sinfo", "--noheader", "--format=%t"]
        wait_until(lambda: b"idle" in subprocess.run(state, capture_output=True).stdout)
        yield
