"""Sequential tests by betting, which may be looked at after every observation.

A gambler starts with 1, and bets on payoffs whose mean is at most 0 if there is nothing to find.
By Ville's inequality, the wealth then ever reaches 1 / alpha with a chance of at most alpha.
"""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

Series = NDArray[np.float64]

# The shares of its wealth that each of several gamblers risks. Small ones find small effects.
_STAKES = np.array([0.03, 0.08, 0.16, 0.24, 0.33, 0.5, 0.85])
_WEIGHTS = np.array([0.08, 0.12, 0.2, 0.24, 0.2, 0.1, 0.06])
_LARGEST = 230.0  # of a logarithm, so that the wealth is a number that JSON holds
_MEMORY = 0.99  # of a running mean, for each observation


def wealth(payoffs: Series, worst_losses: Series) -> Series:
    """The wealth after each bet. A bet's worst possible loss must be known before its payoff."""
    logs = np.log1p(np.outer(payoffs / worst_losses, _STAKES)).cumsum(0)
    found: Series = np.exp(logs.clip(max=_LARGEST)) @ _WEIGHTS
    return found


def recent_means(values: Series, weights: Series, first: float) -> Series:
    """For each value, the weighted mean of those before it, in which old ones fade."""

    def before(terms: Series) -> Series:
        sums = accumulate(terms.tolist(), lambda total, term: _MEMORY * total + term, initial=0.0)
        return np.array([*sums])

    sums, totals = before(values * weights)[:-1], before(weights)[:-1]
    return (sums + first) / (totals + 1)
