"""The pipeline as a Prefect flow, with each DVC stage a task: `python flows/train.py`."""

import os

# Prefect and DVC read these as they are imported.
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
os.environ.setdefault("DVC_NO_ANALYTICS", "1")
os.environ.setdefault("DO_NOT_TRACK", "1")

import subprocess
import sys
from pathlib import Path

import networkx
from dvc.repo import Repo
from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE

PROJECT = Path(__file__).resolve().parents[1]


@task(task_run_name="{stage}", cache_policy=NO_CACHE)
def reproduce(stage: str) -> None:
    """DVC decides whether the stage needs to run, so Prefect caches nothing."""
    # The stages' `python` must be this one, also where no environment is activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    with subprocess.Popen(
        [sys.executable, "-m", "dvc", "repro", "--single-item", stage],
        cwd=PROJECT,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout or ():
            if line.strip():
                get_run_logger().info("%s", line.rstrip())
    if process.returncode:
        raise RuntimeError(f"the stage {stage} failed; its log says why")


def stages_in_order() -> list[str]:
    with Repo(str(PROJECT)) as repo:
        graph = repo.index.graph
        return [stage.addressing for stage in networkx.dfs_postorder_nodes(graph)]


@flow
def train() -> None:
    for stage in stages_in_order():
        reproduce(stage)


if __name__ == "__main__":
    train()
