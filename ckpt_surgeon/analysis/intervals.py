"""95% confidence intervals."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """A mean and the half-width of its interval, which is NaN where one observation cannot give any."""

    mean: float
    margin: float

    def bounds(self, floor: float = -math.inf, ceiling: float = math.inf) -> list[float] | None:
        if math.isnan(self.margin):
            return None
        return [max(self.mean - self.margin, floor), min(self.mean + self.margin, ceiling)]


def student_t(freedom: float) -> float:
    """The 97.5% quantile. With t = sqrt(freedom) * tan(angle), the density is cos(angle) ** (freedom - 1)."""
    angles = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles[1:]))


def clustered_mean(totals: Sequence[float], counts: Sequence[int]) -> Estimate:
    """The mean of values that come in groups, given each group's sum and size. Only the groups are independent."""
    groups, mean = len(counts), sum(totals) / sum(counts)
    if groups < 2:
        return Estimate(mean, math.nan)
    scatter = sum((total - mean * count) ** 2 for total, count in zip(totals, counts, strict=True))
    return Estimate(mean, student_t(groups - 1) * math.sqrt(scatter * groups / (groups - 1)) / sum(counts))


def relative_change(before: Sequence[float], after: Sequence[float]) -> Estimate:
    """The change of the mean as a share of the earlier mean, with Welch's interval."""
    samples, base = (before, after), fmean(before)
    change = fmean(after) / base - 1
    if min(map(len, samples)) < 2:
        return Estimate(change, math.nan)
    errors = [variance(sample) / len(sample) for sample in samples]
    if not any(errors):
        return Estimate(change, 0.0)
    shares = [error / sum(errors) for error in errors]
    freedom = 1 / sum(share**2 / (len(sample) - 1) for share, sample in zip(shares, samples, strict=True))
    return Estimate(change, student_t(freedom) * math.sqrt(sum(errors)) / base)
