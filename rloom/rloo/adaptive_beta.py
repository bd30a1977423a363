"""`target_kl`: the proportional controller of Ziegler et al. 2019."""

import math

from rloom.config.rloo import ObjectiveSettings

_LARGEST_ERROR = 0.2
# KL may stay below its target for a thousand steps. Beta would then be too small to come back in time.
_REACH = 100


def next_beta(beta: float, kl: float, config: ObjectiveSettings) -> float:
    """beta (1 + gain clip(KL / target - 1, -0.2, 0.2)), with the KL of the step that was trained at `beta`."""
    if config.target_kl is None or not math.isfinite(kl):
        return beta
    error = min(max(kl / config.target_kl - 1, -_LARGEST_ERROR), _LARGEST_ERROR)
    return min(max(beta * (1 + config.target_kl_gain * error), config.beta / _REACH), config.beta * _REACH)
