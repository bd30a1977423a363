"""The metrics of scores on verifiable tasks: pass@k, and the shares of prompts that are solved.

Scores are [prompts, samples], where NaN marks an unscored sample. It is not right, and a prompt with no scored sample
is left out.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from rloom.intervals import Values, is_binary, mean_over_prompts, share
from rloom.records import PerSample, SampleMask
from rloom.rewards.functions import Scores

SOLVED = ("always", "sometimes", "never")
DEFAULT_THRESHOLD = 1.0

_ROUNDING = 1e-6  # 0.7 + 0.2 + 0.1 is below 1, and float32's 0.9 is below 0.9


def is_right(scores: PerSample, threshold: float) -> SampleMask:
    """Return which scores reach the threshold, up to rounding."""
    return scores >= threshold - _ROUNDING * abs(threshold)


def pass_at_k(right: NDArray[np.int64], samples: int, k: int) -> Values:
    """Estimate for each prompt the chance that one of k samples is right, from `right` of its `samples`.

    This is 1 - C(n - c, k) / C(n, k), the unbiased estimator of Chen et al. 2021.
    """
    return np.array([1 - math.comb(samples - count, k) / math.comb(samples, k) for count in range(samples + 1)])[right]


def solved_shares(scores: Scores, threshold: float) -> dict[str, float]:
    """Compute the shares of prompts whose samples are all right, partly right and all wrong. One sample gives none."""
    if (samples := scores.total.shape[1]) == 1:
        return {}
    metrics = {}
    for prefix, values in _by_prefix(scores).items():
        right = _count_right(values, threshold)
        for name, hits in zip(SOLVED, (right == samples, right % samples > 0, right == 0), strict=True):
            metrics[f"{prefix}solved/{name}"] = share(hits).value
    return metrics


def score_metrics(scores: Scores, threshold: float) -> dict[str, float]:
    """Compute each reward's mean, and pass@k for k = 1, 2, 4, ... and n, with intervals; and the solved shares."""
    samples = scores.total.shape[1]
    metrics = {"prompts": len(scores.total)} | mean_over_prompts(scores.total).named("reward")
    for name, values in scores.by_reward.items():
        metrics |= mean_over_prompts(values).named(f"rewards/{name}/mean")
    for prefix, values in _by_prefix(scores).items():
        right = _count_right(values, threshold)
        for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
            metrics |= share(pass_at_k(right, samples, k)).named(f"{prefix}pass@{k}")
    return metrics | solved_shares(scores, threshold)


def evaluation_metrics(scores: Scores, threshold: float, sets: Sequence[str]) -> dict[str, float]:
    """Compute `score_metrics` for an evaluation in training, pooled and for each set.

    `sets` names each prompt's set, or is empty if there is only one.
    """
    parts = {"eval_": scores}
    for name in dict.fromkeys(sets):
        chosen = np.array([own == name for own in sets])
        by_reward = {reward: values[chosen] for reward, values in scores.by_reward.items()}
        parts[f"eval_{name}_"] = Scores(scores.total[chosen], by_reward)
    return {
        prefix + name: value for prefix, part in parts.items() for name, value in score_metrics(part, threshold).items()
    }


def verifiable(scores: Scores, threshold: float) -> dict[str, str]:
    """Say whose pass rates are worth showing, as the prefix of their metrics mapped to the start of their labels.

    A threshold that the user chose is meant for the total. The default one suits a reward that gives only 0 and 1, or
    exactly 1 as full marks, and not a reward model. It suits no sum of several, where 1 may be for the format alone.
    """
    if threshold != DEFAULT_THRESHOLD:
        return {"": ""}
    candidates = _by_prefix(scores)
    labels = {f"rewards/{name}/": f"{name} " for name in scores.by_reward} if len(candidates) > 1 else {"": ""}
    return {prefix: label for prefix, label in labels.items() if _has_full_marks(candidates[prefix])}


def named_rewards(scores: Scores) -> list[str]:
    """Return the rewards to show beside the total: all, unless there is only one and the total is the same."""
    differs = any(not np.array_equal(values, scores.total, equal_nan=True) for values in scores.by_reward.values())
    return list(scores.by_reward) if differs or len(scores.by_reward) > 1 else []


def _by_prefix(scores: Scores) -> Mapping[str, PerSample]:
    """Return the scores that have pass rates, by the prefix of their metrics: the total, and each of several."""
    each = scores.by_reward if len(scores.by_reward) > 1 else {}
    return {"": scores.total} | {f"rewards/{name}/": values for name, values in each.items()}


def _count_right(scores: PerSample, threshold: float) -> NDArray[np.int64]:
    return is_right(scores, threshold).sum(axis=1)[~np.isnan(scores).all(axis=1)]


def _has_full_marks(scores: PerSample) -> bool:
    known = scores[~np.isnan(scores)]
    return bool(len(known)) and (is_binary(known) or math.isclose(known.max(), DEFAULT_THRESHOLD))
