"""Samples whose log-probabilities are not quite, or not at all, the trainer's."""

from dataclasses import replace

import pytest

from etude.engines.embedded.trainer import EmbeddedTrainer
from etude.schema.files import read_jsonl
from etude.schema.tables import SAMPLES
from etude.training.learner import LogprobMismatch


def collect_with_error(project, error):
    project.prepare()
    project.stage("collect", "v1")
    project.stage("adapt", "v1")
    path = project.files.samples("v1") / "samples.parquet"
    samples = [replace(s, logprobs=[p + error for p in s.logprobs]) for s in SAMPLES.read(path)]
    SAMPLES.write(path, samples)


@pytest.mark.parametrize("cap", [None, 2])
def test_a_gap_that_rounding_cannot_explain_stops_training_with_nothing_saved(project, cap):
    project.set(algorithm={"importance_cap": cap}, trainer={"save_seconds": 0})
    collect_with_error(project, -1)
    with pytest.raises(LogprobMismatch, match=r"\b1 from"):
        project.stage("train", "v1")
    assert not list(project.files.work.glob("train@v1/*/saves/0*"))


def test_importance_weights_start_the_ratio_at_one_and_outlast_an_interruption(
    project, monkeypatch
):
    project.set(algorithm={"importance_cap": 2}, trainer={"save_seconds": 0})
    collect_with_error(project, -0.28)
    step = EmbeddedTrainer.step
    with monkeypatch.context() as patch:
        patch.setattr(EmbeddedTrainer, "step", lambda *all: step(*all) if all[2] < 3 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            project.stage("train", "v1")
    project.stage("train", "v1")
    steps = read_jsonl(project.files.rounds("v1") / "steps.jsonl")
    assert [step["sampler_gap"] for step in steps] == pytest.approx([0.28] * 4, abs=1e-4)
    assert (steps[0]["logprob_gap"], steps[0]["clip_fraction"]) == pytest.approx((0, 0), abs=1e-5)
