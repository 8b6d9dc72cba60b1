"""Starts servers, and sees them gone again."""

import logging
import os
import re
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, STDOUT, TimeoutExpired

from etude.config.secrets import Redactor
from etude.engines.vllm import guard
from etude.engines.vllm.server import ServerError, VllmServer
from etude.engines.vllm.settings import HOST, SERVED_NAME, VllmSettings, environment
from etude.schema.errors import OUT_OF_MEMORY, Killed, ProcessFailed
from etude.utils.processes import child_process, how_it_ended

log = logging.getLogger(__name__)

_GUARD = "etude_guard"
_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 5
_PORTS_TRIED = 3
_GRACE_SECONDS = 20
_EXIT_SECONDS = 120
_LINES_SHOWN = 25
_LONGEST_LINE = 400
# What vLLM puts before a message: the process, and then the level, the time and the place.
_PREFIX = re.compile(r"^(\([^)]*pid=\d+\) )*([A-Z]+ [\d-]+ [\d:]+ \[[^]]*\] )?")
_EXCEPTION = re.compile(r"[\w.]+(Error|Exception): ")
_SMALLER = "lower model.max_model_len, or raise sampler.tensor_parallel."
_HINTS = {
    r"is less than desired [GC]PU memory utilization": (
        "Another process holds some of the memory. Lower sampler.gpu_memory_utilization, or end it."
    ),
    r"No available memory for the cache|available KV cache memory": (
        "The weights leave too little memory for the cache. Raise sampler.gpu_memory_utilization, "
        + _SMALLER
    ),
    OUT_OF_MEMORY.pattern: (
        "It ran out of memory. Lower sampler.gpu_memory_utilization, give a low --max-num-seqs in "
        "sampler.args, " + _SMALLER
    ),
    r"Failed to infer device type": "This vLLM found no GPU. Check model.device and the driver.",
    r"Unknown quantization method": (
        "This vLLM lacks the method in model.quantization. Install its plugin, or sample the "
        "weights as they are with `sampler.args: [--quantization, None]`."
    ),
    r"unrecognized arguments": "Check sampler.args, and the version of vLLM.",
}


class ServerCrash(ProcessFailed):
    """A server of ours failed. Its message names a log, which is therefore kept."""


class _ServerLost(Killed, ServerCrash):
    """A server died that had been working."""


@contextmanager
def started(
    python: Path,
    arguments: list[str],
    shares: list[list[str]],
    settings: VllmSettings,
    is_controlled: bool = False,
) -> Iterator[list[VllmServer]]:
    """One server for each share of the GPUs. When the block ends, so has each of its processes.

    One that `is_controlled` also has vLLM's routes for sleeping and for new weights.
    """
    with _scratch() as scratch, ExitStack() as stack:
        variables = _open_control_routes(scratch) if is_controlled else {}
        arguments = [*arguments, *["--middleware", f"{_GUARD}.KeyGuard"] * is_controlled]
        log.info("Starting vLLM, which logs to %s.", scratch)
        began = time.monotonic()
        replicas = []
        for number, gpus in enumerate(shares):
            log_file = scratch / f"{number}.log"
            replica = _Replica(python, arguments, gpus, log_file, settings, variables)
            stack.callback(replica.stop)
            replicas.append(replica)
        # Called first, so that all are asked to end before any is waited for.
        for replica in replicas:
            stack.callback(replica.ask_to_end)
        waiting = replicas
        while waiting := [replica for replica in waiting if not replica.is_ready()]:
            if time.monotonic() > began + settings.start_seconds:
                limit = f"sampler.start_seconds ({settings.start_seconds:g})"
                raise waiting[0].failure(f"was not ready within {limit}")
            time.sleep(_POLL_SECONDS)
        log.info("vLLM is ready after %.0f s.", time.monotonic() - began)
        try:
            yield [replica.server for replica in replicas]
        except Exception:
            _raise_if_dead(replicas)
            raise
        _raise_if_dead(replicas)


@dataclass
class _Replica:
    """One server's process, which is started again if its port was taken."""

    python: Path
    arguments: list[str]
    gpus: list[str]
    log_file: Path
    settings: VllmSettings
    variables: dict[str, str]

    def __post_init__(self) -> None:
        self._running, self._starts, self._is_up = ExitStack(), 0, False
        self._start()

    def _start(self) -> None:
        self._starts += 1
        # Whoever holds the port, only our server can know its second name.
        port, self._key, self._mark = _free_port(), secrets.token_hex(24), secrets.token_hex(8)
        line = [str(self.python), *self.arguments]
        line += ["--port", str(port), "--served-model-name", SERVED_NAME, self._mark]
        env = environment(self.python, self.gpus, self._key, self.log_file.parent) | self.variables
        with self.log_file.open("wb") as output:
            starting = child_process(line, env=env, stdin=DEVNULL, stdout=output, stderr=STDOUT)
            self.process = process = self._running.enter_context(starting)
        url, has_ended = f"http://{HOST}:{port}/v1", lambda: process.poll() is not None
        timeout, retries = self.settings.timeout_seconds, self.settings.max_retries
        self.server = VllmServer(url, self._key, timeout, retries, has_ended)

    def is_ready(self) -> bool:
        if (status := self.process.poll()) is not None:
            is_taken = "address already in use" in read_log(self.log_file).lower()
            if not is_taken or self._starts == _PORTS_TRIED:
                raise self.failure(f"{how_it_ended(status)} while starting")
            self.stop()
            self._start()
            return False
        brief = VllmServer(self.server.base_url, self._key, _ANSWER_SECONDS)
        with suppress(ServerError):
            self._is_up = brief.is_healthy() and self._mark in (c["id"] for c in brief.models())
        return self._is_up

    def failure(self, what: str) -> ServerCrash:
        return ServerCrash(f"vLLM {what}. {explain(self.log_file, self._key)}")

    def ask_to_end(self) -> None:
        self.process.terminate()

    def stop(self) -> None:
        # Time to give back its shared memory, which would outlast a kill.
        with self._running, suppress(TimeoutExpired):
            self.process.wait(_GRACE_SECONDS if self._is_up else 0)
        _wait_for_group(self.process.pid)


def _open_control_routes(scratch: Path) -> dict[str, str]:
    shutil.copyfile(guard.__file__, scratch / f"{_GUARD}.py")
    path = os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")]))
    return {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": path}


def _raise_if_dead(replicas: list[_Replica]) -> None:
    # The calls only saw a connection fail, and the log says why.
    for replica in replicas:
        # When its engine has died, the server stays up for some seconds more.
        if replica.server.has_ended() or not replica.server.is_healthy(_GRACE_SECONDS):
            status = replica.process.poll()
            what = "stopped working" if status is None else how_it_ended(status)
            raise _ServerLost(*replica.failure(f"{what} while sampling").args)


@contextmanager
def _scratch() -> Iterator[Path]:
    """A folder for logs and vLLM's own sockets, whose paths must be short."""
    folder, is_needed = Path(tempfile.mkdtemp(prefix="etude-vllm-")), False
    try:
        yield folder
    except ServerCrash:
        is_needed = True
        raise
    finally:
        if not is_needed:
            shutil.rmtree(folder, ignore_errors=True)


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _wait_for_group(group: int) -> None:
    # A killed worker holds its GPU memory until the driver has cleaned up and it has exited.
    give_up_at = time.monotonic() + _EXIT_SECONDS
    while any(_is_live_member(process, group) for process in Path("/proc").glob("[0-9]*")):
        if time.monotonic() > give_up_at:
            raise ProcessFailed(f"vLLM's processes (group {group}) were killed, but do not end.")
        time.sleep(_POLL_SECONDS / 5)


def _is_live_member(process: Path, group: int) -> bool:
    try:
        fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
        state, its_group, threads = fields[0], int(fields[2]), int(fields[17])
    except (OSError, IndexError):
        return False
    # A zombie holds nothing once its other threads are gone, and a container may never reap it.
    return its_group == group and (state != b"Z" or threads > 1)


def read_log(path: Path) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", path.read_text(encoding="utf-8", errors="replace"))


def explain(path: Path, key: str) -> str:
    """The log's end, and what to change if the cause is a known one."""
    text = Redactor().also(key)(read_log(path))
    lines = [line for raw in text.splitlines() if (line := _PREFIX.sub("", raw).rstrip())]
    # A worker's error is the cause, and the server's own long traceback comes after it.
    earlier = [line for line in lines[:-_LINES_SHOWN] if _EXCEPTION.match(line)]
    causes = list(dict.fromkeys(earlier))[:3]
    shown = [*causes, *["..."] * bool(causes), *lines[-_LINES_SHOWN:]]
    fixes = [hint for pattern, hint in _HINTS.items() if re.search(pattern, text)]
    heading = f"From its log, {path}:" if lines else "Its log is empty."
    return "\n".join([heading, *(f"  {line[:_LONGEST_LINE]}" for line in shown), *fixes[:1]])
