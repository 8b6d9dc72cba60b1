"""Simulators in processes that are reused, since one may take seconds to start."""

import asyncio
import contextlib
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from etude.envs import worker
from etude.schema.errors import InputError, PolicyFailure, error_of
from etude.schema.records import Json
from etude.utils.processes import child_process, how_it_ended, kill_group

_CLOSE_SECONDS = 2


class SimulatorError(Exception):
    """No fault of the policy's, so the rollout is tried again, on a new process."""


class Simulator:
    def __init__(self, name: str, settings: Json) -> None:
        self._stack, self._thread = ExitStack(), ThreadPoolExecutor(1)
        command = [sys.executable, "-P", "-m", worker.__name__]
        self._process = self._stack.enter_context(
            child_process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        self._start: tuple[object, ...] | None = (name, settings, sys.path)
        self.is_sound = True  # no call has failed, or was left in the middle

    @property
    def is_usable(self) -> bool:
        return self.is_sound and self._process.poll() is None

    async def ask(self, method: str, *arguments: object) -> Any:
        self.is_sound = False
        return await asyncio.wrap_future(self._thread.submit(self.call, method, *arguments))

    def call(self, method: str, *arguments: object) -> Any:
        self.is_sound = False
        if start := self._start:
            self._start = None
            self._exchange("start", start)
        result = self._exchange(method, arguments)
        self.is_sound = True
        return result

    def _exchange(self, method: str, arguments: tuple[object, ...]) -> Any:
        process = self._process
        assert process.stdin and process.stdout
        try:
            pickle.dump((method, arguments), process.stdin)
            process.stdin.flush()
            kind, result = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise SimulatorError(f"the simulator {how_it_ended(process.wait())}") from None
        if kind == "policy":
            self.is_sound = True
            raise PolicyFailure(result)
        if kind != "done":
            raise (
                SimulatorError(result) if kind == "failure" else error_of(kind, result, InputError)
            )
        return result

    def close(self) -> None:
        """A sound one gets a moment to clean up. All that it started ends with it."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if self.is_usable and self._process.stdin:
                self._process.stdin.close()
                self._process.wait(_CLOSE_SECONDS)
        kill_group(self._process.pid)
        self._thread.shutdown()
        with contextlib.suppress(OSError):
            self._stack.close()


class Pool:
    """It has as many processes as were ever wanted at once."""

    def __init__(self, name: str, settings: Json) -> None:
        self._name, self._settings = name, settings
        self._idle: list[Simulator] = []
        self._all: set[Simulator] = set()
        self._lock = threading.Lock()

    @contextmanager
    def lease(self) -> Iterator[Simulator]:
        simulator = self._take()
        try:
            yield simulator
        finally:
            if simulator.is_usable:
                self._idle.append(simulator)
            else:
                self._discard(simulator)

    def close(self) -> None:
        for simulator in self._all.copy():
            self._discard(simulator)
        self._idle.clear()

    def _take(self) -> Simulator:
        with contextlib.suppress(IndexError):
            while not (simulator := self._idle.pop()).is_usable:
                self._discard(simulator)
            return simulator
        self._all.add(simulator := Simulator(self._name, self._settings))
        return simulator

    def _discard(self, simulator: Simulator) -> None:
        with self._lock:
            if simulator in self._all:
                self._all.remove(simulator)
                simulator.close()
