"""A mean with its 95% confidence interval."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float


def estimate_mean(values: list[float]) -> Estimate:
    """Student's t interval, from two or more independent values."""
    mean = fmean(values)
    margin = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return Estimate(mean, mean - margin, mean + margin)
