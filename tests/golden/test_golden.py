"""Each algorithm still makes the samples, weights and decision that expected.json records.

After a change that is meant, `python -m tests.golden.record FOLDER --update` records them anew.
"""

import gc
import json

import pytest

import etude
from tests.golden.cases import CASES, run
from tests.golden.record import EXPECTED, portable

# Of a column's root mean square. With no vector instructions, results move by a seventh of this.
TOLERANCE = 2e-4
# For what is rounding alone, such as the first step's distance from the sampler.
NOISE = 2e-6


@pytest.fixture(scope="module")
def expected():
    return json.loads(EXPECTED.read_text())


@pytest.fixture
def golden(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gc.freeze()  # or each stage's collection of garbage walks all of torch again
    yield run
    gc.unfreeze()


def by_column(record):
    return {
        f"{file}:{column}": numbers
        for file, columns in record["floats"].items()
        for column, numbers in columns.items()
    }


@pytest.mark.parametrize("name", CASES)
def test_a_run_is_as_it_was_recorded(golden, expected, name):
    found = portable(folder := golden(name))
    assert by_column(found) == {
        column: pytest.approx(numbers, abs=TOLERANCE * abs(numbers[0]) + NOISE)
        for column, numbers in by_column(expected[name]).items()
    }
    assert found["exact"] == expected[name]["exact"]
    if name == "empo2":
        rounds = [etude.load(version, project=folder) for version in ("v1", "v2", "v3")]
        modes = [(any(r.calls.tips != "[]"), any(r.samples.off_policy)) for r in rounds]
        assert modes == [(False, False), (True, False), (True, True)]
    if name.startswith("tools"):
        calls = etude.load("v1", project=folder).calls
        assert calls.messages.str.contains("tool_call_id").any()


def test_the_recorded_runs_learn_and_meet_both_verdicts(expected):
    assert list(expected) == list(CASES)
    assert {record["exact"]["outcome"] for record in expected.values()} == {"passed", "refused"}
    for name in CASES.keys() - {"apo", "custom", "baseline"}:
        changes = [
            numbers[0]
            for column, numbers in by_column(expected[name]).items()
            if column.endswith(("model.safetensors:lora_B", "model.safetensors:weights"))
        ]
        assert min(changes) > 1e-3, name
