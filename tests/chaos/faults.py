"""Each fault, where it can strike, and what a message that names its cause says."""

import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import psutil

from tests.chaos.world import STAGE_COMMAND, STAGES
from tests.support.processes import wait_until

TRAINING = ["train@v1", "train@v2"]
ROLLOUTS = [s for s in STAGES if s.startswith(("collect", "evaluate", "train@v2", "report"))]
RUNNER = r"\S*python\S* -P -m etude.runner.pools"
RANK = r"\S*python\S* -P -m etude.engines.verl.worker"
DVC_WORKER = r"\S*python\S* -P -m etude.pipeline.executors.dvc.worker"
BUSY = r"in use by|is busy|Unable to acquire lock|another dvc command"


@dataclass(frozen=True)
class Fault:
    """`strike(world, rng)` says whether it hit anything."""

    name: str
    strike: Callable
    cause: str | None  # with None, it must stop no command
    stages: list = field(default_factory=lambda: STAGES)
    needs: str | None = None  # a process to wait for
    at_once: bool = False  # as its stage starts
    silences: bool = False  # it can leave nobody to say anything

    def explains(self, said, status):
        if self.silences and status == -signal.SIGKILL:
            return True
        # Python prints one for a Ctrl-C that comes before the first line of any program.
        is_plain = "Traceback" not in said or self.name == "ctrl_c"
        return bool(self.cause and is_plain and re.search(self.cause, said))


def settle(world):
    """Until the command stops, or its stage has ended."""
    stage = world.stage()

    def is_over():
        time.sleep(0.05)
        return world.process.poll() is not None or world.stage() not in (stage, None)

    wait_until(is_over, seconds=600)


def endure(world, rng):
    """An outage is brief, or as long as the stage lets it be."""
    if rng.random() < 0.3:
        time.sleep(rng.uniform(0.2, 1))
    else:
        settle(world)


def killing(pattern):
    def strike(world, rng):
        if not (found := world.family(pattern)):
            return False
        try:
            rng.choice(found).kill()
        except psutil.NoSuchProcess:
            return False
        settle(world)
        return True

    return strike


def kill_dvc(world, rng):
    if world.command[0] == "etude" and rng.random() < 0.5:
        return killing(DVC_WORKER)(world, rng)
    world.process.kill()
    return world.process.wait() != 0


def ctrl_c(world, rng):
    os.killpg(world.process.pid, signal.SIGINT)
    settle(world)
    return True


def kill_sampler(world, rng):
    world.endpoint.process.kill()
    endure(world, rng)
    world.endpoint.start()
    world.endpoint.wait()
    return True


def full_disk(world, rng):
    disk = world.folder / "disk"
    assert disk.is_mount()
    with suppress(OSError), (disk / "ballast").open("wb", buffering=0) as ballast:
        with suppress(OSError):
            while True:
                ballast.write(bytes(1 << 20))
        ballast.truncate(ballast.tell() - rng.choice([0, 0, 4096, 65536]))
    settle(world)
    (disk / "ballast").unlink()
    return True


def truncate_one(files, rng, world):
    files = [f for f in sorted(files) if f.suffix == ".parquet" or "checkpoint" in f.parts[:-1]]
    if not (files := [file for file in files if file.is_file()]):
        return False
    file = rng.choice(files)
    print(f"  truncating {file.relative_to(world.project.root)}")
    file.chmod(0o644)
    os.truncate(file, rng.randrange(file.stat().st_size // 2))
    return True


def truncate_after_crash(world, rng):
    """As a machine that lost its power may leave a file."""
    world.kill_everyone()
    files = world.project.files
    unfinished = [*files.work.glob("*/*/**/*"), *files.root.glob("history/evaluations/**/*")]
    return truncate_one(unfinished, rng, world) or truncate_one(files.runs.rglob("*"), rng, world)


def truncate_input(world, rng):
    """One of the results that DVC has just found whole, of the stage before or of the tasks."""
    stage, files = world.stage() or "", world.project.files
    kind, _, version = stage.partition("@")
    parent = {"v1": "v0", "v2": "v1"}.get(version)
    folders = {
        "collect": [files.checkpoint(str(parent)), files.runs / "_tasks"],
        "adapt": [files.rollouts(version)],
        "train": [files.checkpoint(str(parent)), files.samples(version)],
        "evaluate": [files.checkpoint(version)],
    }.get(kind, [files.checkpoint("v1"), files.checkpoint("v2")])
    return bool(stage) and truncate_one([f for d in folders for f in d.rglob("*")], rng, world)


def second_run(world, rng):
    log = world.folder / f"second-{world.starts}.log"
    second = world.launch(rng.choice([["dvc", "repro"], ["etude", "run"]]), log)
    status, said = second.wait(900), log.read_text(errors="replace")
    # It may get the project, if the first ends or loses a race for DVC's lock.
    if status == 0:
        assert world.process.poll() is not None, said
    else:
        assert any(fault.explains(said, status) for fault in world.faults), said
    return True


def spoiling(name, fault):
    def strike(world, rng):
        server = getattr(world, name)
        server.fault, before, stage = fault, server.spoiled, world.stage()
        try:
            wait_until(
                lambda: (
                    server.spoiled > before
                    or world.process.poll() is not None
                    or (name == "endpoint" and world.stage() != stage)
                ),
                seconds=600,
            )
            endure(world, rng)
        finally:
            server.fault = None
        return server.spoiled > before

    return strike


@contextmanager
def flag(path):
    path.touch()
    yield
    path.unlink()


def poisoning(name):
    def strike(world, rng):
        with flag(world.folder / name):
            settle(world)
        # Unless it came too late for the stage, it must have stopped it.
        return world.process.poll() not in (None, 0)

    return strike


KILLED = r"exited with (-9|137)|killed by signal 9"
NO_ANSWER = r"gave no answer|did not answer"
DAMAGED = r"is damaged"
FAULTS = [
    Fault("kill_dvc", kill_dvc, KILLED, silences=True),
    Fault("kill_stage", killing(STAGE_COMMAND), KILLED),
    Fault("kill_runner", killing(RUNNER), KILLED, ROLLOUTS, needs=RUNNER),
    Fault("kill_sampler", kill_sampler, NO_ANSWER, ["collect@v1"], needs=RUNNER),
    Fault("kill_rank", killing(RANK), r"A rank was killed", ["train@v1"], needs=RANK),
    Fault("ctrl_c", ctrl_c, r"interrupted|KeyboardInterrupt|exited with (130|-2)"),
    Fault("full_disk", full_disk, r"disk is full|No space left on device"),
    Fault("truncated_after_crash", truncate_after_crash, None, STAGES[3:], silences=True),
    Fault("truncated_input", truncate_input, DAMAGED, STAGES[3:], at_once=True),
    Fault("second_run", second_run, BUSY),
    Fault("endpoint_429", spoiling("endpoint", 429), r"status 429", ROLLOUTS, needs=RUNNER),
    Fault("endpoint_500", spoiling("endpoint", 500), r"status 500", ROLLOUTS, needs=RUNNER),
    Fault("endpoint_slow", spoiling("endpoint", "slow"), r"timed out", ROLLOUTS, needs=RUNNER),
    Fault("endpoint_half", spoiling("endpoint", "half"), NO_ANSWER, ROLLOUTS, needs=RUNNER),
    Fault("mlflow_down", spoiling("mlflow", "down"), None, STAGES[3:]),
    Fault("nan_reward", poisoning("nan_reward"), r"returned nan", ROLLOUTS, needs=RUNNER),
    Fault("nan_gradient", poisoning("nan_gradient"), r"not finite", TRAINING, at_once=True),
]
