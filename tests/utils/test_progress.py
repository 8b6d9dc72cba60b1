"""Progress, into a log and on a real terminal."""

import os
import pty
import re
import sys
import termios
from contextlib import redirect_stderr, suppress

import pytest
from wcwidth import wcswidth

from etude.utils import progress as module
from etude.utils.progress import progress

LABEL = "[red]版 :smile:"


@pytest.fixture
def wait(monkeypatch):
    """A function that moves the clock on."""
    waits = []
    monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": lambda: sum(waits)}))
    return waits.append


def test_a_log_gets_a_plain_line_now_and_then(wait, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with progress(LABEL, 6, 2, at_once=3) as advance:
        for _ in range(4):
            wait(10)
            advance()
    statuses = ["2/6 in 0:00:00", "4/6 in 0:00:20, about 0:00:07 left", "6/6 in 0:00:40"]
    assert capsys.readouterr() == ("", "".join(f"{LABEL}: {status}\n" for status in statuses))


@pytest.mark.parametrize("width", [20, 70])
def test_two_bars_on_a_terminal_keep_to_their_line_and_leave_stdout_alone(wait, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (24, width))
    stdout, shown = sys.stdout, b""
    with (
        os.fdopen(theirs, "w", encoding="utf-8") as terminal,
        redirect_stderr(terminal),
        progress(LABEL, 2, 0) as advance,
        progress("none", 0, 0),
    ):
        wait(1)
        advance()
        assert (sys.stdout, sys.stderr) == (stdout, terminal)
    with os.fdopen(ours, "rb", 0) as screen, suppress(OSError):  # the other end is closed
        while more := screen.read(4096):
            shown += more
    text = re.sub(r"\x1b\[[\d;]*m", "", shown.decode())
    assert ("\x1b" not in text, text.count("\n")) == (True, 2)
    assert {wcswidth(frame) for frame in re.split("[\r\n]+", text.strip("\r\n"))} == {width}
    if width == 70:
        assert re.search(rf"\r{re.escape(LABEL)} ━.* 1/2 in 0:00:01, about 0:00:01 left\r", text)
