"""The scripts in hpc/, under real SLURM."""

import shutil
import time
from pathlib import Path

import psutil
import pytest

from etude.schema.files import read_jsonl
from tests.support.processes import wait_until, words_in
from tests.support.projects import REPOSITORY

# Slow enough to be interrupted, and it lists the optimizer's steps.
LOSS = """
import os, time

def loss(inputs):
    with open(os.environ["STEPS"], "a") as file:
        print(os.environ.get("SLURM_RESTART_COUNT", 0), file=file)
    time.sleep(1)
    return -inputs.advantages * inputs.logprobs
"""


class Jobs:
    def __init__(self, project):
        self._project = project

    def submit(self, *arguments, **variables):
        return self._project.command("sbatch", "--parsable", *arguments, **variables).strip()

    def state(self, job):
        time.sleep(0.5)
        return self._project.command("squeue", "-h", "-t", "all", "-j", job, "-o", "%T").strip()

    def output(self, job):
        path = self._project.root / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def finish(self, job, state="COMPLETED"):
        wait_until(lambda: self.state(job) in ("COMPLETED", "FAILED", "CANCELLED"), 600)
        assert self.state(job) == state, self.output(job)
        names = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
        assert not [name for name in names if f"/tmp/etude-{job}-" in " ".join(name or [])]
        assert not [*Path("/tmp").glob(f"etude-{job}-*")]
        return self.output(job)


@pytest.fixture
def jobs(project):
    shutil.copytree(REPOSITORY / "hpc", project.root / "hpc")
    project.set(runners="ray", tracking={"monitors": []})
    project.commit()
    yield Jobs(project)
    project.command("scancel", "--user=root")
    wait_until(lambda: not project.command("squeue", "--noheader").strip())


def test_a_job_that_is_preempted_and_then_warned_saves_each_time_and_goes_on(
    project, jobs, tmp_path
):
    (project.root / "slow.py").write_text(LOSS)
    project.set(algorithm={"loss": "slow.py:loss"}, paths={"persist_root": str(tmp_path / "kept")})
    project.set(
        train={"epochs": 6, "minibatches": 1, "online_steps": 2}, trainer={"save_seconds": 1e6}
    )
    steps = tmp_path / "steps"
    job = jobs.submit("hpc/run.sbatch", "dvc", "repro", "train@v1", STEPS=str(steps))
    wait_until(lambda: words_in(steps).count("0") >= 2 or jobs.state(job) == "FAILED", 600)
    jobs.submit("--partition=urgent", "--exclusive", "--wrap=true")
    wait_until(lambda: "1" in words_in(steps) or jobs.state(job) == "FAILED", 600)
    project.command("scancel", "--batch", "--signal=USR1", job)
    said = jobs.finish(job)
    assert said.count("stopped on request") == 2
    assert (len(words_in(steps)), set(words_in(steps))) == (12, {"0", "1", "2"})
    taken = read_jsonl(project.files.rounds("v1") / "steps.jsonl")
    assert [step["step"] for step in taken] == list(range(1, 13))
    assert not project.files.evaluation("v1").exists()
    [logs] = (tmp_path / "kept").glob("*/logs")
    assert "Ray is up" in (logs / f"slurm-{job}.out").read_text()
    assert [*logs.glob("ray-*/raylet.out")]

    assert "v1 scores" in jobs.finish(jobs.submit("hpc/run.sbatch", "dvc", "repro", "evaluate@v1"))
    assert "no version" in jobs.finish(
        jobs.submit("hpc/run.sbatch", "etude", "eval", "v9"), "FAILED"
    )


def test_a_lasting_cluster_takes_ray_jobs_from_whoever_has_its_token(project, jobs):
    job = jobs.submit("hpc/cluster.sbatch")
    wait_until(lambda: "End it with" in jobs.output(job) or jobs.state(job) == "FAILED", 600)
    source, submit = jobs.output(job).splitlines()[-3:-1]
    refused = f"{source}; RAY_AUTH_TOKEN=wrong ray job list"
    assert "auth" in project.command("bash", "-c", refused, status=1).lower()
    assert "Starting 1 Ray runners" in project.command("bash", "-c", f"{source}; {submit}")
    assert project.json("report/metrics.json")["test_tasks"] == 20
    project.command("scancel", job)
    jobs.finish(job, "CANCELLED")
    assert not (project.files.work / "cluster.env").exists()
