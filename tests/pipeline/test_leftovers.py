"""What the project's code does in one stage never reaches the next, in the resident process."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest
import torch
from opentelemetry import trace

from etude.engines.resident import keeping_engines, keeps_engines
from etude.resident.leftovers import ProcessState

MEMORY = 2**50


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """Runs code as a project's module, and says why the process is then unfit, if it is."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)

    def run(code, load=import_module, memory=MEMORY):
        (tmp_path / "mine.py").write_text(code)
        before = ProcessState()
        try:
            load("mine")
            return before.why_spoiled(memory)
        finally:
            before.restore()

    with torch.enable_grad():
        yield run


def test_variables_and_modules_are_put_back(stage, monkeypatch):
    monkeypatch.setenv("KEPT", "before")
    assert stage("import os, torch; os.environ.update(KEPT='after', ADDED='1')") is None
    assert (os.environ["KEPT"], os.environ.get("ADDED")) == ("before", None)
    assert "mine" not in sys.modules


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("from torch import set_grad_enabled; set_grad_enabled(False)", "torch's settings"),
        ("import os; os.environ['CUDA_VISIBLE_DEVICES'] = '3'", "CUDA_VISIBLE_DEVICES"),
        (
            "from opentelemetry import trace; from opentelemetry.sdk.trace import TracerProvider\n"
            "trace._TRACER_PROVIDER = TracerProvider()",
            "tracer provider",
        ),
    ],
)
def test_what_cannot_be_undone_ends_the_process(stage, code, reason):
    assert reason in stage(code)


def test_an_import_in_a_rollout_or_much_memory_ends_it_too(stage):
    with ThreadPoolExecutor() as threads:
        assert "during rollouts" in stage("", lambda n: threads.submit(import_module, n).result())
    assert "memory" in stage("", memory=2**20)


def test_no_engine_stays_if_the_variable_says_so(monkeypatch):
    with keeping_engines():
        assert keeps_engines()
        monkeypatch.setenv("ETUDE_RESIDENT", "0")
        assert not keeps_engines()
