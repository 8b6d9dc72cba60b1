"""The user's code ends the process, or tries to."""

import os
import subprocess
import sys

import pytest

from etude.cli.main import main
from etude.runner.agent.exits import no_early_success

SCRIPT = """
import os
from os import _exit

import etude

def agent(task):
    if not os.fork():
        os._exit(0)
    print("The child ended with", os.wait()[1], flush=True)
    _exit(0)

etude.Runner(agent).step({})
"""


def test_an_agent_that_ends_the_process_fails_it_by_name(tmp_path):
    (tmp_path / "mine.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "mine.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "The child ended with 0\n")
    assert "mine.py, line 11, called os._exit(0)" in done.stderr


@pytest.mark.parametrize(
    "code",
    ["sys.exit(0)", "sys.exit(256)", "class solve:\n    def __init__(self):\n        sys.exit()"],
)
def test_an_exit_while_the_agent_loads_is_a_failure(tmp_path, monkeypatch, capsys, code):
    (tmp_path / f"leaving{len(code)}.py").write_text(f"import sys\n{code}\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    with pytest.raises(SystemExit, match="2"):
        main(["runner", "--agent", f"leaving{len(code)}.py:solve"])
    assert "sys.exit()" in capsys.readouterr().err


def test_the_programs_own_exit_is_as_it_was_afterwards():
    before = os._exit
    with no_early_success():
        with no_early_success():
            pass
        assert os._exit is not before
    assert os._exit is before
