"""Means with 95% confidence intervals. A prompt is one observation, however many samples it has."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

Values = NDArray[np.float64]

Z = float(special.ndtri(0.975))


class Estimate(NamedTuple):
    """A value and the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float

    def named(self, name: str) -> dict[str, float]:
        """Return the metrics `name`, `name_low` and `name_high`."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def excludes(self, value: float) -> bool:
        return self.low > value or self.high < value


UNKNOWN = Estimate(math.nan, math.nan, math.nan)


def share(values: Values | NDArray[np.bool_]) -> Estimate:
    """Estimate the mean of values between 0 and 1, with Wilson's interval.

    Values in between vary less than 0s and 1s do, and so count as more trials: this is the effective sample size of
    Korn and Graubard 1998. Their variance is taken with Agresti and Coull's z^2 / 2 further 0s and 1s, since a task
    that is nearly never solved may have a few easy prompts that the sample lacks.
    """
    if not (count := len(values)):
        return UNKNOWN
    value = float(values.mean())
    padded, padded_squares = ((total + Z**2 / 2) / (count + Z**2) for total in (values.sum(), np.square(values).sum()))
    trials = float(count * padded * (1 - padded) / (padded_squares - padded**2))
    centre, half_width = trials * value + Z**2 / 2, Z * math.sqrt(trials * value * (1 - value) + Z**2 / 4)
    low, high = ((centre + side * half_width) / (trials + Z**2) for side in (-1, 1))
    return Estimate(value, min(max(low, 0.0), value), max(min(high, 1.0), value))


def continuous_mean(values: Values) -> Estimate:
    """Estimate a mean, with Student's interval."""
    if (count := len(values)) < 2:
        return Estimate(float(values[0]) if count else math.nan, math.nan, math.nan)
    centre = float(values.mean())
    half_width = float(special.stdtrit(count - 1, 0.975) * values.std(ddof=1) / math.sqrt(count))
    return Estimate(centre, centre - half_width, centre + half_width)


def mean_over_prompts(samples: Values) -> Estimate:
    """Estimate the mean of [prompts, samples], without the NaNs.

    The interval is Student's; or Wilson's for 0s and 1s, where Student's fails near either end.
    """
    counts, known = (~np.isnan(samples)).sum(axis=1), samples[~np.isnan(samples)]
    if not len(known):
        return UNKNOWN
    sums, counts = np.nansum(samples, axis=1)[counts > 0], counts[counts > 0]
    # The linearised ratio of sums to counts, which is each prompt's own mean if all counts are equal.
    by_prompt = sums / counts.mean() + known.mean() * (1 - counts / counts.mean())
    return (share if is_binary(known) else continuous_mean)(by_prompt)


def is_binary(values: Values) -> bool:
    return bool(np.isin(values, (0, 1)).all())
