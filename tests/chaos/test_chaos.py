"""Seeded faults in whole runs. The seed picks each fault, its stage and its delay.

Where in the code that delay ends depends on the machine, so no two runs are quite alike.
"""

import os
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from random import Random

import pytest

from tests.chaos import promises
from tests.chaos.faults import FAULTS, ROLLOUTS
from tests.chaos.servers import service
from tests.chaos.world import STAGES, World
from tests.support.processes import wait_until
from tests.support.projects import REPOSITORY, ProbeProject

SEED = int(os.environ.get("ETUDE_CHAOS_SEED") or 0)
COUNT = int(os.environ.get("ETUDE_CHAOS_FAULTS") or 0)
FAULTS_IN_A_RUN = 10
SHORT_FORM = ("kill_stage", "ctrl_c", "full_disk", "truncated_after_crash", "endpoint_half")


def batches():
    if not COUNT:
        return [[fault for fault in FAULTS if fault.name in SHORT_FORM]]
    faults = [FAULTS[at % len(FAULTS)] for at in range(COUNT)]
    Random(SEED).shuffle(faults)
    return [faults[at : at + FAULTS_IN_A_RUN] for at in range(0, COUNT, FAULTS_IN_A_RUN)]


@pytest.fixture(scope="module")
def servers(tmp_path_factory, tiny_model):
    """`etude serve` of the tiny model, and MLflow."""
    folder = tmp_path_factory.mktemp("servers")
    mlflow = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", "--workers=1"]
    with (
        ProbeProject(folder / "project", tiny_model()) as base,
        (folder / "log").open("w") as log,
    ):
        environment = base.environment(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
        options = {"cwd": base.root, "env": environment, "stdout": log, "stderr": log}
        with service([*mlflow, "--backend-store-uri=sqlite:///mlflow.db"], **options) as tracker:
            base.prepare()
            with service(["etude", "serve", "--version=v0"], **options) as endpoint:
                endpoint.wait()
                tracker.wait()
                yield endpoint, tracker


@contextmanager
def small_disk(folder):
    """Yields whether this user may mount one."""
    folder.mkdir(parents=True)
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "chaos", folder])
    try:
        yield mount.returncode == 0
    finally:
        if mount.returncode == 0:
            subprocess.run(["cp", "-a", folder, folder.with_name("disk-at-the-end")])
            subprocess.run(["umount", "--lazy", folder], check=True)


def reach(world, fault, stage):
    """Waits for `stage`, or a later one that the fault can strike. False if none comes."""
    last = STAGES.index(fault.stages[-1])
    while world.goes_on():
        if (now := world.stage()) and STAGES.index(now) > last:
            return False
        is_due = now in fault.stages and STAGES.index(now) >= STAGES.index(stage)
        if is_due and (not fault.needs or world.family(fault.needs)):
            return True
        time.sleep(0.05)
    return False


def wait_for_a_moment(world, fault, rng):
    """Most of a tiny stage is its imports, so most delays count from the start of its work."""
    stage, began = world.stage(), time.time()
    work = world.project.files.work / str(stage)

    def is_working():
        try:
            return any(path.stat().st_mtime > began for path in work.glob("*/*"))
        except FileNotFoundError:
            return True

    def has_scored():
        world.note_finished()
        return len(world.finished) > scored or world.stage() != stage

    if stage in ROLLOUTS and rng.random() < 0.6:
        # In the midst of a round, which has finished rollouts to lose.
        scored = len(world.finished)
        wait_until(has_scored, seconds=600)
        return
    if rng.random() < 0.75 and (not fault.needs or fault.name == "kill_rank"):
        wait_until(lambda: is_working() or world.stage() != stage, seconds=600)
    time.sleep(rng.uniform(0, 0.3 if fault.name == "kill_rank" else 2))


def suffer(world, faults, rng):
    """Runs the command to its end, and gives back the faults that hit nothing."""
    missed = []
    timetable = [(rng.choice(fault.stages), fault) for fault in faults]
    world.start()
    for stage, fault in sorted(timetable, key=lambda entry: STAGES.index(entry[0])):
        while reach(world, fault, stage):
            if not fault.at_once:
                wait_for_a_moment(world, fault, rng)
            world.note_finished()
            if world.process.poll() is None:
                where = world.stage() or "DVC"
                world.faults.append(fault)
                if fault.strike(world, rng):
                    print(f"struck: {fault.name} in {where}")
                    break
        else:
            missed.append(fault)
    world.finish()
    if any(fault.name in ("mlflow_down", "truncated_input") for fault in world.faults):
        # The run outlasted the fault, and the next one makes up for it.
        world.start()
        world.finish()
    print(f"stopped by: {', '.join(world.stops)}")
    return missed


@pytest.mark.parametrize("number", range(len(batches())))
def test_a_run_outlasts_its_faults(number, servers, tiny_model, tmp_path, monkeypatch):
    faults, rng = batches()[number], Random(f"{SEED}/{number}")
    for run in range(5):
        folder = tmp_path / f"run-{run}"
        with small_disk(folder / "disk") as is_mounted:
            if not is_mounted:
                warnings.warn("No disk can be mounted, so none is filled.", stacklevel=1)
                faults = [fault for fault in faults if fault.name != "full_disk"]
            command = [["dvc", "repro"], ["etude", "run"]][number % 2]
            world = World(folder, tiny_model(), *servers, command)
            versions = world.project.params["versions"]
            versions["v2"]["train"]["max_staleness"] = rng.randrange(2)
            if any(fault.name == "kill_rank" for fault in faults):
                python = str(REPOSITORY / ".venv-verl/bin/python")
                verl = {"preset": "verl", "python": python, "devices": 2, "save_seconds": 0}
                versions["v1"]["trainer"] = verl
            world.project.set(versions=versions)
            world.project.commit()
            try:
                faults = suffer(world, faults, rng)
                world.check_nothing_is_left()
            finally:
                world.kill_everyone()
            monkeypatch.setenv("CHAOS", str(folder))
            with world.project:
                promises.check_rollouts(world)
                promises.check_champion(world)
                promises.check_weights(world)
        if not faults:
            return
    pytest.fail(f"these never hit anything: {[fault.name for fault in faults]}")
