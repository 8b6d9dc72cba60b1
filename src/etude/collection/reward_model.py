"""A reward model for choices: from the feedback on some labels, the likely score of every label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.stats import pearsonr

Matrix = NDArray[np.floating]
Rows = NDArray[np.int_]

# In units of score: the standard deviations of what a label's name says about a request, of what
# similar requests say, and of one rating.
_BY_NAME, _BY_NEIGHBOURS, _NOISE = 0.1, 0.4, 0.3
_LOCALITY = 3.0  # how fast a rating's bearing falls with the cosine distance
_NEIGHBOURS = 10  # over which a request's embedding is averaged
# Added to the score of a choice that has never been liked, and on top for a new kind of request.
_OPTIMISM, _FOR_NOVELTY = 0.3, 0.4
_STRAY_LIKES = 0.1  # the share of a wrong choice's ratings that are likes all the same
_LEAST_RATINGS = 30
_BY_CHANCE = 0.01


@dataclass(frozen=True)
class Rating:
    request: int  # a row of the requests' embeddings
    choice: int  # a row of the choices'
    score: float


class ChoiceRewardModel:
    """A Gaussian process for each choice, on sentence embeddings of the requests.

    Its prior mean is how well the choice's name fits the request.
    """

    def __init__(
        self, requests: Matrix, choices: Matrix, ratings: Sequence[Rating], old: Sequence[int] = ()
    ) -> None:
        """`old` are the requests that an earlier run has seen."""
        centred, count = _unit(requests - requests.mean(0)), min(_NEIGHBOURS, len(requests))
        near = np.array([np.argpartition(-(centred @ r), count - 1)[:count] for r in centred])
        # Requests that nobody rated still show which ones are of a kind.
        self._requests = _unit(np.array([centred[rows].mean(0) for rows in near]))
        is_old = np.isin(np.arange(len(requests)), old)
        known = is_old[near].mean(1) / is_old.mean() if old else np.ones(len(requests))
        self._novelty = (1 - known).clip(min=0)
        named = self._requests @ choices.T
        named -= named.mean(0)
        named -= named.mean(1, keepdims=True)
        self._prior = 1 / len(choices) + _BY_NAME * named / (named.std() or 1)
        self._rated = np.array([rating.request for rating in ratings], dtype=int)
        self._chosen = np.array([rating.choice for rating in ratings], dtype=int)
        self._scores = np.array([rating.score for rating in ratings], dtype=float)
        surprises = self._scores - self._prior[self._rated, self._chosen]
        self._weights, self._foretold = np.zeros((len(ratings), len(choices))), self._scores.copy()
        for choice in np.unique(self._chosen):
            rows = self._rated[own := self._chosen == choice]
            precision = np.linalg.inv(self._covariance(rows, rows) + _NOISE**2 * np.eye(len(rows)))
            self._weights[own, choice] = weights = precision @ surprises[own]
            self._foretold[own] -= weights / precision.diagonal()

    @property
    def is_predictive(self) -> bool:
        """Whether it foretells each rating from the others better than chance would."""
        if len(self._scores) < _LEAST_RATINGS or np.ptp(self._scores) == 0:
            return False
        test = pearsonr(self._foretold, self._scores, alternative="greater")
        return bool(test.pvalue < _BY_CHANCE)

    def best(self, requests: Sequence[int]) -> list[int]:
        """The most promising choice for each of these requests.

        One that has less than its share of the likes gets a bonus. Else a label that the model
        never gives, or whose requests are new, would never be tried.
        """
        rows = np.array(requests, dtype=int)
        expected = self._prior[rows] + self._covariance(rows, self._rated) @ self._weights
        likes = np.bincount(self._chosen, self._scores - _STRAY_LIKES, expected.shape[1]).clip(0)
        lack = (1 - likes / (likes.mean() or 1)).clip(min=0)
        bonus = np.outer(_OPTIMISM + _FOR_NOVELTY * self._novelty[rows], lack)
        return [int(choice) for choice in np.argmax(expected + bonus, 1)]

    def _covariance(self, rows: Rows, others: Rows) -> Matrix:
        cosines = self._requests[rows] @ self._requests[others].T
        found: Matrix = _BY_NEIGHBOURS**2 * np.exp(_LOCALITY * (cosines - 1))
        return found


def _unit(vectors: Matrix) -> Matrix:
    found: Matrix = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)
    return found
