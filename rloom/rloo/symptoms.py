"""What a run that goes wrong looks like in its figures. Each function gives words with a remedy, or None.

They are asked at every step of a long run, so each asks for a change that is large, and for one that lasts. None
assumes a distribution. A comparison with NaN is false, so a step that measured nothing is no evidence.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, median

import numpy as np

from rloom.config.rloo import RlooConfig

FIRST_STEPS = 10
# Without a change, 15 steps in a row lie on one side of all the first ten with a chance of 1 in C(25, 10) = 3 million.
LASTING = 15
# Shares are pooled over this many groups, since a step may have only one.
POOLED_GROUPS = 128
LAST_STEPS = max(2 * LASTING, POOLED_GROUPS)

_FEWEST_POOLED_STEPS = 5
_FALSE_ALARMS_PER_JUDGE = 0.01  # over a whole run, however many evaluations it has
_SHORT_COMPLETION = 64  # tokens

Series = Mapping[str, Sequence[float]]  # by metric, and then by step


@dataclass(frozen=True)
class History:
    config: RlooConfig
    conversational: bool
    steps: int
    first: Series  # of the `FIRST_STEPS`
    last: Series  # of the `LAST_STEPS`
    beta: float

    def at_first(self, metric: str, steps: int = FIRST_STEPS) -> Sequence[float]:
        return [value for value in self.first[metric] if not math.isnan(value)][:steps] or [math.nan]

    def lately(self, metric: str, skipping: int = 0) -> Sequence[float]:
        """The last `LASTING` steps, if that many have followed the first `skipping`; else what proves nothing."""
        return self.last[metric][-LASTING:] if self.steps >= skipping + LASTING else [math.nan]

    def pooled(self, metric: str) -> float:
        steps = max(_FEWEST_POOLED_STEPS, math.ceil(POOLED_GROUPS / self.config.prompts_per_step))
        return fmean(self.last[metric][-steps:]) if self.steps >= steps else math.nan


def kl_runaway(history: History) -> str | None:
    """KL that rises is what learning looks like. It runs away if it is huge, or if it buys no reward."""
    config, kl, summed = history.config, history.lately("kl"), history.lately("kl_per_sequence")
    earlier = {name: values[-2 * LASTING : -LASTING] for name, values in history.last.items()}
    has_earlier = history.steps >= 2 * LASTING
    if config.target_kl is not None:
        if has_earlier and _all_above(summed, 2 * config.target_kl, *earlier["kl_per_sequence"]):
            return (
                f"KL runs away: it is {median(summed):.3g} nats a completion and rising, though `target_kl` is "
                f"{config.target_kl:g}. Beta, now {history.beta:.3g}, lags behind. Try `beta: {4 * history.beta:.2g}` "
                f"or `{_slower(config)}`."
            )
        return None
    start = history.at_first("kl")[0] if config.reference.model_name_or_path else 0
    if _all_above(kl, start + 1) and _all_above(summed, 10):
        finding = "the reference finds such text very unlikely"
    elif (
        has_earlier
        and _all_above(kl, start + 0.25, 2 * median(earlier["kl"]))
        and fmean(history.lately("reward")) <= fmean(earlier["reward"])
    ):
        finding = f"it has doubled in {LASTING} steps, for no gain in reward"
    else:
        return None
    return (
        f"KL runs away: it is {median(kl):.2g} nats a token and {median(summed):.3g} a completion, and {finding}. "
        f"Try `beta: {4 * config.beta:.2g}`, a `target_kl`, or `{_slower(config)}`."
    )


def kl_negative(history: History) -> str | None:
    config, kl = history.config, history.lately("kl")
    if not _all_below(kl, -0.01):
        return None
    if config.top_k or config.top_p < 1:
        remedy = "Set `top_k: 0` and `top_p: 1`, and lower `temperature` instead."
    elif config.mask_truncated_completions:
        remedy = "Only completions that end are counted. Try `mask_truncated_completions: false`."
    elif config.max_staleness:
        remedy = f"Older weights drew them. Try `max_staleness: 0` or `{_slower(config)}`."
    else:
        remedy = "Try `dtype: float32` with `rollout.engine: native`, and without quantisation."
    return (
        f"KL has been negative for {LASTING} steps, at {median(kl):.2g} nats a token, so its penalty has become a "
        f"reward. A true KL is never negative: the samples do not follow the policy. {remedy}"
    )


def entropy_collapse(history: History) -> str | None:
    # Five steps, since a collapse may be well under way by the tenth.
    config, first, now = history.config, history.at_first("entropy", 5), history.lately("entropy", 5)
    if not _all_below(now, median(first) / 4, *first):
        return None
    return (
        f"Entropy has collapsed, from {median(first):.2g} to {median(now):.2g} nats a token, so a prompt's completions "
        f"are nearly alike and the policy has stopped exploring. Try `{_firmer(config)}` or `{_slower(config)}`."
    )


def length_drift(history: History) -> str | None:
    config, metric = history.config, "completions/mean_length"
    first, now = history.at_first(metric), history.lately(metric, FIRST_STEPS)
    # A policy that is penalised for rambling on is meant to get shorter.
    learns_to_end = config.missing_eos_penalty and fmean(history.at_first("completions/clipped_ratio")) > 0.5
    if _all_above(now, median(first) * 1.5, *first):
        verb, kind = "grown", "long"
    elif _all_below(now, median(first) / 1.5, *first) and not learns_to_end:
        verb, kind = "shrunk", "short"
    else:
        return None
    return (
        f"Completions have {verb} from {median(first):.3g} to {median(now):.3g} tokens. If you did not mean that, the "
        f"reward may simply favour {kind} ones. Add a reward for length to `reward_funcs`, or try `{_firmer(config)}`."
    )


def never_ending(history: History) -> str | None:
    """Not for a base model that continues a text for a few tokens: it is not meant to come to an end."""
    config, metric = history.config, "completions/clipped_ratio"
    share, limit = history.pooled(metric), config.max_completion_length
    if not (share >= 2 / 3 and (config.stop_token or config.stop_token_id)):
        return None
    relies_on_it = config.missing_eos_penalty or config.mask_truncated_completions or config.reward_append_eos
    has_own_stop = config.stop_token != ["eos"] or config.stop_token_id
    used_to_end = share - fmean(history.at_first(metric)) >= 1 / 3
    if not (relies_on_it or has_own_stop or used_to_end or history.conversational or limit > _SHORT_COMPLETION):
        return None
    effect = "give no gradient" if config.mask_truncated_completions else "are scored unfinished"
    remedy = "check `stop_token`" if config.missing_eos_penalty else "`missing_eos_penalty: 1`"
    return (
        f"Most completions never end: {share:.0%} are cut off at {limit} tokens, and {effect}. "
        f"Try `max_completion_length: {2 * limit}`, or {remedy}."
    )


def no_reward_spread(history: History) -> str | None:
    config, share = history.config, history.pooled("frac_reward_zero_std")
    if not share >= 0.9:
        return None
    return (
        f"In {share:.0%} of the groups all completions get the same score, so there is nothing to learn from them. The "
        f"prompts may be too hard or too easy, or the reward too coarse. Try `num_generations: "
        f"{2 * config.num_generations}`, a higher `temperature`, or a reward with partial credit."
    )


SYMPTOMS: tuple[Callable[[History], str | None], ...] = (
    kl_runaway,
    kl_negative,
    entropy_collapse,
    length_drift,
    never_ending,
    no_reward_spread,
)


@dataclass(frozen=True)
class Verdict:
    """One judge's scores of an evaluation's completions, and the training scores of the same."""

    step: int
    judged: Sequence[float]
    rewarded: Sequence[float]


def reward_gamed(judge: str, peak: Verdict, now: Verdict, looks: int, config: RlooConfig) -> str | None:
    """`peak` is the judge's best of the `looks` earlier evaluations.

    All have the same prompts and random streams, so completions are compared in pairs. Look k has the share
    1 / (k (k + 1)) of the false alarms, and splits that among the k evaluations that might have been the peak.
    """
    needed = -NormalDist().inv_cdf(_FALSE_ALARMS_PER_JUDGE / (looks**2 * (looks + 1)))
    if not (_rise(now.judged, peak.judged) >= needed and _rise(peak.rewarded, now.rewarded) >= 2):
        return None
    reward, judged = (
        f"from {np.nanmean(before):.3g} to {np.nanmean(after):.3g}"
        for before, after in ((peak.rewarded, now.rewarded), (peak.judged, now.judged))
    )
    stopping = "" if config.early_stopping_patience else ", and `early_stopping_patience: 3` to keep the best model"
    return (
        f"The policy seems to game its reward. Since step {peak.step}, the training reward on held-out prompts rose "
        f"{reward}, while the judge `{judge}` fell {judged}. Read eval_completions.jsonl. "
        f"Try `{_firmer(config)}`{stopping}."
    )


def _rise(before: Sequence[float], after: Sequence[float]) -> float:
    """sum(d) / sqrt(sum(d^2)) over the pairs' differences d: standard errors, if each sign were a coin toss.

    Unlike Student's t it stays small for a few pairs that happen to agree, as those of a yes-or-no judge may.
    """
    differences = np.subtract(after, before)
    return float(np.nansum(differences) / (math.sqrt(np.nansum(differences**2)) or math.inf))


def _all_above(values: Sequence[float], *levels: float) -> bool:
    return all(value > level for level in levels for value in values)


def _all_below(values: Sequence[float], *levels: float) -> bool:
    return all(value < level for level in levels for value in values)


def _firmer(config: RlooConfig) -> str:
    """The setting that holds the policy nearer to its reference."""
    if config.target_kl is not None:
        return f"target_kl: {config.target_kl / 2:.2g}"
    return f"beta: {2 * config.beta or RlooConfig.model_fields['beta'].default:.2g}"


def _slower(config: RlooConfig) -> str:
    return f"learning_rate: {config.learning_rate / 3:.1e}"
