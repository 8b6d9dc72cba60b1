"""The reward model for choices, on requests that lie in three clusters."""

import numpy as np
import pytest

from etude.collection.reward_model import ChoiceRewardModel, Rating

TRUTH = np.arange(240) % 3


@pytest.fixture
def embeddings():
    draw = np.random.default_rng(0)
    requests = np.eye(8)[TRUTH] + draw.normal(0, 0.15, (len(TRUTH), 8))
    # The names of the choices say nothing about the requests.
    return requests / np.linalg.norm(requests, axis=1, keepdims=True), np.eye(8)[5:]


def test_it_finds_a_choice_that_was_never_served_despite_wrong_thumbs(embeddings):
    draw = np.random.default_rng(1)
    served, is_wrong = draw.integers(0, 2, 150), draw.random(150) < 0.1
    ratings = [
        Rating(n, served[n], float((served[n] == TRUTH[n]) ^ is_wrong[n])) for n in range(150)
    ]
    model = ChoiceRewardModel(*embeddings, ratings)
    assert model.is_predictive
    assert np.mean(model.best(range(150, 240)) == TRUTH[150:]) > 0.95


def test_it_is_not_trusted_on_random_thumbs_nor_on_few_or_equal_ones(embeddings):
    def is_trusted(scores, seed=0):
        served = np.random.default_rng(seed).integers(0, 3, len(scores))
        ratings = [Rating(n, served[n], score) for n, score in enumerate(scores)]
        return ChoiceRewardModel(*embeddings, ratings).is_predictive

    coins = [np.random.default_rng(1000 + seed).integers(0, 2, 150) for seed in range(100)]
    assert sum(is_trusted(scores, seed) for seed, scores in enumerate(coins)) <= 8
    assert not (is_trusted([]) or is_trusted([0, 1] * 5) or is_trusted([1] * 150))


def test_a_new_kind_of_request_gets_the_choice_that_has_no_likes(embeddings):
    old = np.flatnonzero(TRUTH < 2).tolist()
    model = ChoiceRewardModel(*embeddings, [Rating(n, TRUTH[n], 1.0) for n in old[:80]], old)
    assert np.mean(model.best(range(240)) == TRUTH) > 0.95
