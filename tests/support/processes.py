"""Waiting for things that other processes do."""

import socket
import time
from contextlib import suppress

import psutil


def wait_until(condition, seconds=90):
    """The limit only keeps a failure from hanging."""
    give_up_at = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up_at, "the condition never held"
        time.sleep(0.02)
    return result


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def words_in(path):
    return path.read_text().split() if path.exists() else []


def residents(root):
    """The supervisors of the project's runs, which are no descendants of their dvc."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if "etude.resident.supervisor" in process.cmdline() and process.cwd() == str(root):
                found.append(process)
    return found
