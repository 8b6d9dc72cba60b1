"""Starts servers, and sees them gone again."""

import contextlib
import logging
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from etude.engines.vllm.command import HOST, SERVED_NAME, environment
from etude.engines.vllm.logs import explain, read_log
from etude.engines.vllm.server import Server, ServerError
from etude.engines.vllm.settings import VllmSettings
from etude.schema.errors import Killed, ProcessFailed
from etude.utils.processes import child_process, how_it_ended

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 5
_PORTS_TRIED = 3
_GRACE_SECONDS = 20
_EXIT_SECONDS = 120


class ServerFailure(ProcessFailed):
    """Its message names a log, which is therefore kept."""


class _ServerLost(Killed, ServerFailure):
    """It had been working."""


@contextmanager
def started(
    python: Path, arguments: list[str], shares: list[list[str]], settings: VllmSettings
) -> Iterator[list[Server]]:
    """One server for each share of the GPUs. When the block ends, so has each of its processes."""
    with _scratch() as scratch, ExitStack() as stack:
        log.info("Starting vLLM, which logs to %s.", scratch)
        began = time.monotonic()
        replicas = []
        for number, gpus in enumerate(shares):
            replica = _Replica(python, arguments, gpus, scratch / f"{number}.log", settings)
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


class _Replica:
    def __init__(
        self,
        python: Path,
        arguments: list[str],
        gpus: list[str],
        log_file: Path,
        settings: VllmSettings,
    ) -> None:
        self._python, self._arguments, self._gpus = python, arguments, gpus
        self._log_file, self._settings = log_file, settings
        self._running = ExitStack()
        self._starts = 0
        self._is_up = False
        self._start()

    def _start(self) -> None:
        self._starts += 1
        # Whoever holds the port, only our server can know its second name.
        port, self._key, self._mark = _free_port(), secrets.token_hex(24), secrets.token_hex(8)
        line = [str(self._python), *self._arguments]
        line += ["--port", str(port), "--served-model-name", SERVED_NAME, self._mark]
        with self._log_file.open("wb") as output:
            starting = child_process(
                line,
                env=environment(self._python, self._gpus, self._key, self._log_file.parent),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            self.process = process = self._running.enter_context(starting)
        self.server = Server(
            f"http://{HOST}:{port}/v1",
            self._key,
            self._settings.timeout_seconds,
            self._settings.max_retries,
            has_ended=lambda: process.poll() is not None,
        )

    def is_ready(self) -> bool:
        if (status := self.process.poll()) is not None:
            is_taken = "address already in use" in read_log(self._log_file).lower()
            if not is_taken or self._starts == _PORTS_TRIED:
                raise self.failure(f"{how_it_ended(status)} while starting")
            self.stop()
            self._start()
            return False
        brief = Server(self.server.base_url, self._key, _ANSWER_SECONDS)
        with contextlib.suppress(ServerError):
            self._is_up = brief.is_healthy() and self._mark in (c["id"] for c in brief.models())
        return self._is_up

    def failure(self, what: str) -> ServerFailure:
        return ServerFailure(f"vLLM {what}. {explain(self._log_file, self._key)}")

    def ask_to_end(self) -> None:
        self.process.terminate()

    def stop(self) -> None:
        # Time to give back its shared memory, which would outlast a kill.
        with self._running, contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_GRACE_SECONDS if self._is_up else 0)
        _wait_for_group(self.process.pid)


def _raise_if_dead(replicas: list[_Replica]) -> None:
    """The calls only saw a connection fail, and the log says why."""
    for replica in replicas:
        # When its engine has died, the server stays up for some seconds more.
        if replica.server.has_ended() or not replica.server.is_healthy(_GRACE_SECONDS):
            status = replica.process.poll()
            what = "stopped working" if status is None else how_it_ended(status)
            raise _ServerLost(*replica.failure(f"{what} while sampling").args)


@contextmanager
def _scratch() -> Iterator[Path]:
    """For logs and vLLM's own sockets, whose paths must be short."""
    folder, is_needed = Path(tempfile.mkdtemp(prefix="etude-vllm-")), False
    try:
        yield folder
    except ServerFailure:
        is_needed = True
        raise
    finally:
        if not is_needed:
            shutil.rmtree(folder, ignore_errors=True)


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _wait_for_group(group: int) -> None:
    """A killed worker holds its GPU memory until the driver has cleaned up and it has exited."""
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
