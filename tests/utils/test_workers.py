"""What every worker process guarantees, whatever it runs."""

import asyncio
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from etude.schema.errors import NotFound
from etude.utils.workers import Worker, WorkerDied, WorkerPool
from tests.support.processes import is_gone, wait_until, words_in

CHILD = """
import os, subprocess, sys, time
from etude.schema.errors import NotFound
from etude.utils.worker_loop import serve

print("before the loop", flush=True)

def echo(value):
    os.write(1, b"noise")
    return value, sys.stdin.read()

def fail(): raise NotFound("gone")
def unpicklable(): return lambda: 0
def leave(status): sys.exit(status)

def hang(path):
    sleeper = subprocess.Popen(["sleep", "600"])
    with open(path, "w") as file:
        print(os.getpid(), sleeper.pid, file=file)
    time.sleep(600)

serve(sys.modules[__name__], lambda error: error)
"""
PARENT = """
import asyncio, sys, threading
from etude.utils.workers import Worker

call = Worker("-c", sys.argv[1]).acall("hang", "pids")
threading.Thread(target=asyncio.run, args=(call,), daemon=True).start()
sys.stdin.read()
"""


@pytest.fixture
def pool():
    with closing(WorkerPool(lambda: Worker("-c", CHILD))) as workers:
        yield workers


def test_printing_and_reading_leave_the_channel_alone_and_the_worker_is_reused(pool, capfd):
    large = "x" * 2**22
    with pool.lease() as first:
        assert first.call("echo", large) == (large, "")
    with pool.lease() as second:
        assert asyncio.run(second.acall("echo", 1)) == (1, "")
    assert first is second
    assert capfd.readouterr() == ("", "before the loop\nnoisenoise")


def test_an_error_keeps_its_kind_and_only_a_recoverable_one_keeps_the_worker(pool):
    with pool.lease() as worker:
        worker.recoverable = (NotFound,)
        with pytest.raises(NotFound, match="gone"):
            worker.call("fail")
        assert worker.is_usable
        with pytest.raises(AttributeError, match="lambda"):
            worker.call("unpicklable")
    assert worker.process.returncode == -signal.SIGKILL


def test_a_worker_that_dies_gives_its_own_status_to_every_later_call(pool):
    with pool.lease() as worker:
        for status in (7, 8):
            with pytest.raises(WorkerDied) as caught:
                asyncio.run(worker.acall("leave", status))
            assert caught.value.status == 7


def test_a_cancelled_call_ends_the_worker_and_its_children(pool, tmp_path):
    async def hang():
        with pool.lease() as worker:
            await worker.acall("hang", tmp_path / "pids")

    async def cancel():
        hanging = asyncio.create_task(hang())
        pids = await asyncio.to_thread(wait_until, lambda: words_in(tmp_path / "pids"))
        hanging.cancel()
        await asyncio.wait([hanging])
        return pids

    worker, sleeper = asyncio.run(cancel())
    assert is_gone(worker)
    assert wait_until(lambda: is_gone(sleeper))


@pytest.mark.parametrize("is_killed", [True, False])
def test_a_busy_worker_neither_outlives_its_parent_nor_holds_up_its_exit(tmp_path, is_killed):
    command = [sys.executable, "-c", PARENT, CHILD]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE) as parent:
        try:
            worker, sleeper = wait_until(lambda: words_in(tmp_path / "pids"))
            if not is_killed:
                parent.stdin.close()
                assert parent.wait(60) == 0
        finally:
            parent.kill()
    assert wait_until(lambda: is_gone(worker) and is_gone(sleeper))
