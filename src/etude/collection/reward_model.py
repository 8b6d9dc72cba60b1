"""A reward model for choices: from the feedback on some labels, the likely score of every label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.stats import pearsonr

Matrix = NDArray[np.floating]

# The prior's standard deviations, in units of score: of what a label's name says about a request,
# of what similar requests say, and of one rating.
_BY_NAME, _BY_NEIGHBOURS, _NOISE = 0.1, 0.4, 0.3
_LOCALITY = 2.0  # how fast a rating's bearing falls with the cosine distance
_OPTIMISM = 0.3  # added to the score of a choice that has never been liked
_LEAST_RATINGS = 30
_BY_CHANCE = 0.01


@dataclass(frozen=True)
class Rating:
    request: int  # a row of the requests' embeddings
    choice: int  # a row of the choices'
    score: float


class ChoiceRewardModel:
    """A Gaussian process over (request, choice), on sentence embeddings of both.

    It takes a request to have about one right choice, so a rating of one bears on the others.
    """

    def __init__(self, requests: Matrix, choices: Matrix, ratings: Sequence[Rating]) -> None:
        self._requests, self._count = requests, len(choices)
        named = requests @ choices.T
        named -= named.mean(1, keepdims=True)
        self._named = named / (named.std() or 1)
        self._rated = np.array([rating.request for rating in ratings], dtype=int)
        self._chosen = np.array([rating.choice for rating in ratings], dtype=int)
        self._scores = np.array([rating.score for rating in ratings])
        prior = self._covariance(self._rated, self._chosen, self._nearness(self._rated))
        self._precision = np.linalg.inv(prior + _NOISE**2 * np.eye(len(ratings)))
        self._weights = self._precision @ (self._scores - 1 / self._count)

    @property
    def is_predictive(self) -> bool:
        """Whether it foretells each rating from the others better than chance would."""
        if len(self._scores) < _LEAST_RATINGS or np.ptp(self._scores) == 0:
            return False
        foretold = self._scores - self._weights / self._precision.diagonal()
        return bool(pearsonr(foretold, self._scores, alternative="greater").pvalue < _BY_CHANCE)

    def best(self, requests: Sequence[int]) -> list[int]:
        """The most promising choice for each of these requests.

        One that has less than its share of the likes gets a bonus. Else a label that the model
        never gives, or whose requests are new, would never be tried.
        """
        rows = np.array(requests, dtype=int)
        nearness = self._nearness(rows)
        expected = [
            self._covariance(rows, np.full(len(rows), choice), nearness) @ self._weights
            for choice in range(self._count)
        ]
        likes = np.bincount(self._chosen, self._scores, self._count)
        bonus = _OPTIMISM * (1 - likes / likes.mean()).clip(min=0)
        return [int(choice) for choice in np.argmax(expected + bonus[:, None], 0)]

    def _nearness(self, rows: NDArray[np.int_]) -> Matrix:
        cosines = self._requests[rows] @ self._requests[self._rated].T
        nearness: Matrix = np.exp(_LOCALITY * (cosines - 1))
        return nearness

    def _covariance(self, rows: NDArray[np.int_], chosen: NDArray[np.int_], near: Matrix) -> Matrix:
        """Between the scores of these choices for these requests, and those that were rated."""
        by_name = np.outer(self._named[rows, chosen], self._named[self._rated, self._chosen])
        agreement = (chosen[:, None] == self._chosen) - 1 / self._count
        found: Matrix = _BY_NAME**2 * by_name + _BY_NEIGHBOURS**2 * near * agreement
        return found
