"""A mean with its 95% confidence interval."""

import math
from dataclasses import dataclass

from scipy.special import stdtrit

# Values that may depend on one another share an inner list. The lists are independent.
Clusters = list[list[float]]


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float


def mean_of(clusters: Clusters) -> float:
    return math.fsum(map(math.fsum, clusters)) / sum(map(len, clusters))


def standard_error(clusters: Clusters) -> float:
    """From two or more clusters. With one value in each, it is the usual one."""
    mean, count = mean_of(clusters), len(clusters)
    squares = math.fsum((math.fsum(values) - mean * len(values)) ** 2 for values in clusters)
    return math.sqrt(squares * count / (count - 1)) / sum(map(len, clusters))


def estimate_mean(clusters: Clusters) -> Estimate:
    """Student's t interval."""
    mean = mean_of(clusters)
    margin = float(stdtrit(len(clusters) - 1, 0.975)) * standard_error(clusters)
    return Estimate(mean, mean - margin, mean + margin)
