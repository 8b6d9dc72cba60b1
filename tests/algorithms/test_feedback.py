"""Credit and loss for single rated replies."""

import math

import pytest
import torch

from etude.algorithms.losses import LossInputs
from etude.algorithms.registry import algorithm_of
from etude.config.components import AlgorithmSettings
from etude.schema.layout import CALLS_FILE, ROLLOUTS_FILE, SAMPLES_FILE
from etude.schema.tables import CALLS, ROLLOUTS, SAMPLES
from etude.training.samples import adapt_round
from tests.support.records import adapted, make_call, make_rollout


def advantages(rollouts, **settings):
    calls = {r.rollout_id: [make_call(r.rollout_id, 0, [1], [2])] for r in rollouts}
    samples, ledger = adapted(rollouts, calls, name="feedback", **settings)
    assert ledger.trained == len(rollouts)
    return [sample.advantages[-1] for sample in samples]


def test_a_reply_is_compared_with_those_of_the_version_that_served_it():
    scores = [("old", 1), ("old", 0), ("old", 0), ("old", 0), ("new", 1), ("new", 1)]
    rollouts = [make_rollout(str(n), s, str(n), version=v) for n, (v, s) in enumerate(scores)]
    assert advantages(rollouts) == [0.625, -0.375, -0.375, -0.375, 0.25, 0.25]


def test_dislikes_alone_still_teach_and_a_correction_is_a_demonstration():
    rollouts = [make_rollout("served", 0.0), make_rollout("right", metrics={"demonstration": 1.0})]
    assert advantages(rollouts) == [-0.25, 1.0]


def test_a_night_with_nothing_new_and_no_replay_has_no_samples(tmp_path):
    ROLLOUTS.write(tmp_path / ROLLOUTS_FILE, [])
    CALLS.write(tmp_path / CALLS_FILE, [])
    adapt_round(tmp_path, tmp_path / "out", algorithm_of(AlgorithmSettings.of(name="feedback")))
    assert not list(SAMPLES.read(tmp_path / "out" / SAMPLES_FILE))


def test_a_files_good_and_bad_examples_pull_opposite_ways():
    rows = [make_rollout("good", group="a"), make_rollout("bad", group="b", metrics={"label": 0.0})]
    assert advantages(rows, file="examples.jsonl") == [0.5, -0.5]


def test_a_dislike_counts_by_how_likely_the_reply_still_is_and_a_like_in_full():
    now, served = [0.2, 0.2, 0.2, 0.9], [1.0, 1.0, 0.4, 0.3]
    logprobs = torch.tensor(list(map(math.log, now)), requires_grad=True)
    inputs = LossInputs(
        logprobs, torch.tensor(served).log(), torch.tensor([0.5, -0.5, -0.5, -0.5]), logprobs
    )
    algorithm_of(AlgorithmSettings.of(name="feedback")).loss(inputs).loss.sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.5, 0.5 * 0.2, 0.5 * 0.5, 0.5])
