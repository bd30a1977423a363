"""The health monitor of an RL run, and its checks. A check returns a message with a remedy, or None.

The checks run at every step of a long run, so each requires a change that is large, and one that lasts. No check
assumes a distribution. A comparison with NaN is false, so a step that measured nothing is no evidence.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import NormalDist, fmean, median
from typing import Any

import numpy as np

from rloom.config.distill import DistillConfig
from rloom.config.grpo import GrpoConfig
from rloom.config.rloo import RlooConfig
from rloom.records import PerSample, ended
from rloom.rewards.functions import ScoredGroups, name_rows
from rloom.rewards.pass_rates import DEFAULT_THRESHOLD

FIRST_STEPS = 10
# Without a change, 15 steps in a row lie on one side of all the first ten with a chance of 1 in C(25, 10) = 3 million.
LASTING = 15
# Fractions are pooled over this many groups, since a step may have only one.
POOLED_GROUPS = 128
LAST_STEPS = max(2 * LASTING, POOLED_GROUPS)

_FEWEST_POOLED_STEPS = 5
_FALSE_WARNINGS_PER_EVAL_REWARD = 0.01  # over a whole run, however many evaluations it has
_SHORT_COMPLETION = 64  # tokens
# Only a move in the direction of the advantage is clipped. So where the ratios scatter, half is the most there can be.
_MOSTLY_CLIPPED = 0.4
# Mean gaps in log-prob per token: one that counts if it has doubled, and one that counts by itself.
_GROWN_MISMATCH, _LARGE_MISMATCH = 0.05, 0.2
_MISMATCH, _CLIPPED = "sampling/sampling_logp_difference/mean", "clipped"

Series = Mapping[str, Sequence[float]]  # by metric, and then by step

_MONITORED_METRICS = (
    *("reward", "kl", "kl_per_sequence", "entropy"),
    *("completions/mean_length", "completions/clipped_ratio", "frac_reward_zero_std"),
    *("solved/always", "solved/never", _MISMATCH, _CLIPPED),
)


@dataclass(frozen=True)
class HealthWarning:
    """A warning from a health check. `kind` is the name of the check's function."""

    step: int
    kind: str
    message: str


@dataclass(frozen=True)
class History:
    """The metrics of a run's first and last steps, which the checks read."""

    config: RlooConfig
    conversational: bool
    steps: int
    first: Series  # of the `FIRST_STEPS` that measured it
    last: Series  # of the `LAST_STEPS`
    beta: float

    def initial(self, metric: str, steps: int = FIRST_STEPS) -> Sequence[float]:
        """Return the metric's first `steps` values that are not NaN, or one NaN if there are none."""
        return [value for value in self.first[metric] if not math.isnan(value)][:steps] or [math.nan]

    def recent(self, metric: str, skipping: int = 0) -> Sequence[float]:
        """Return the last `LASTING` values if that many steps have followed the first `skipping`, or else one NaN."""
        return self.last[metric][-LASTING:] if self.steps >= skipping + LASTING else [math.nan]

    def measured(self, metric: str, skipping: int = 0) -> Sequence[float]:
        """Like `recent`, but pass over the steps that did not measure the metric, as those with only flat groups."""
        known = [value for value in self.last[metric] if not math.isnan(value)]
        return known[-LASTING:] if len(known) >= skipping + LASTING else [math.nan]

    def pooled(self, metric: str) -> float:
        """Average the metric over the last steps that hold `POOLED_GROUPS` groups. It is NaN until there are enough."""
        steps = max(_FEWEST_POOLED_STEPS, math.ceil(POOLED_GROUPS / self.config.prompts_per_step))
        return fmean(self.last[metric][-steps:]) if len(self.last[metric]) >= steps else math.nan


class HealthMonitor:
    """The monitor that runs the health checks, and raises each kind of warning once.

    It keeps only the history that the checks need, so its memory does not grow with the run.
    """

    def __init__(
        self, config: RlooConfig, conversational: bool = False, state: Mapping[str, Any] | None = None
    ) -> None:
        self._config, self._conversational, state = config, conversational, state or {}
        self._steps: int = state.get("steps", 0)
        self._first, self._last = (
            {name: _with_nans(state.get(part, {}).get(name, ())) for name in _MONITORED_METRICS}
            for part in ("first", "last")
        )
        self._raised: list[str] = list(state.get("raised", ()))
        self._num_evaluations: int = state.get("looks", 0)
        self._peaks = {
            eval_reward: EvalScores(peak["step"], _with_nans(peak["judged"]), _with_nans(peak["rewarded"]))
            for eval_reward, peak in state.get("peaks", {}).items()
        }

    def state(self) -> dict[str, Any]:
        """Return the monitor's state for a checkpoint. The constructor takes it back."""
        peaks = {eval_reward: asdict(peak) for eval_reward, peak in self._peaks.items()}
        history = {"steps": self._steps, "first": self._first, "last": self._last}
        return history | {"raised": self._raised, "looks": self._num_evaluations, "peaks": peaks}

    def forget_warnings(self) -> None:
        self._raised = []

    def forget_evaluations(self) -> None:
        self._num_evaluations, self._peaks = 0, {}

    def after_step(self, step: int, metrics: Mapping[str, float]) -> list[HealthWarning]:
        """Record a step's metrics, run the checks, and return the new warnings."""
        self._steps += 1
        metrics = {**metrics, _CLIPPED: _clipped_share(metrics, self._config)}
        if step < self._config.steps_per_completion:  # only the short and young groups of partial rollouts have ended
            metrics |= dict.fromkeys(("completions/mean_length", "completions/clipped_ratio", _MISMATCH), math.nan)
        for name in _MONITORED_METRICS:
            value = float(metrics.get(name, math.nan))
            self._first[name] += [value] * (len(self._first[name]) < FIRST_STEPS and not math.isnan(value))
            self._last[name] = [*self._last[name][1 - LAST_STEPS :], value]
        beta = metrics.get("beta", self._config.beta)
        history = History(self._config, self._conversational, self._steps, self._first, self._last, beta)
        checks = DISTILLATION_CHECKS if isinstance(self._config, DistillConfig) else CHECKS
        return [warning for check in checks for warning in self._warn_once(step, check.__name__, check(history))]

    def after_evaluation(
        self, step: int, scores: PerSample, eval_rewards: Mapping[str, PerSample]
    ) -> list[HealthWarning]:
        """Compare each held-out reward with its peak, and return the new warnings."""
        warnings: list[HealthWarning] = []
        for eval_reward, values in eval_rewards.items():
            if np.isnan(values).all():
                continue
            peak, now = self._peaks.get(eval_reward), EvalScores(step, values.ravel().tolist(), scores.ravel().tolist())
            if peak is None or np.nanmean(now.judged) > np.nanmean(peak.judged):
                self._peaks[eval_reward] = now
            else:
                finding = reward_gamed(eval_reward, peak, now, self._num_evaluations, self._config)
                warnings += self._warn_once(step, reward_gamed.__name__, finding)
        self._num_evaluations += 1
        return warnings

    def _warn_once(self, step: int, kind: str, message: str | None) -> Iterator[HealthWarning]:
        if message is not None and kind not in self._raised:
            self._raised.append(kind)
            yield HealthWarning(step, kind, message)


def why_unscored(parts: Sequence[ScoredGroups], config: RlooConfig) -> str | None:
    """Return why no completion of a step can be trained on by its score, with a remedy. None if one can."""
    if not parts:
        return (
            f"no group has ended. A completion may take {config.steps_per_completion} steps, so raise `max_steps` or "
            "`rollout.tokens_per_step`."
        )
    groups = [group for part in parts for group in part.groups]
    if isinstance(config, DistillConfig):  # the teacher scores every token
        return _all_cut_off(config) if config.mask_truncated_completions and not ended(groups).any() else None
    names, weights = list(parts[0].scores.by_reward), config.weights_of(len(parts[0].scores.by_reward))
    scored = ~np.isnan(np.concatenate([part.scores.total for part in parts]))
    if not all(weights):  # a reward without weight is only logged
        names = [name for name, weight in zip(names, weights, strict=True) if weight] or names
        scored &= np.concatenate([~np.isnan([part.scores.by_reward[n] for n in names]).all(axis=0) for part in parts])
    errors = [c.episode.error for group in groups for c in group.completions if c.episode and c.has_failed]
    if len(errors) == scored.size:
        return f"the environments failed. {errors[0]}"
    if not scored.any():
        return (
            f"{' and '.join(f'`{name}`' for name in names)} gave None or NaN for all {scored.size} completions, on "
            f"{name_rows(groups)}. Check the rewards, and the columns that they read: an answer checker has no opinion "
            "where it cannot read the gold answer."
        )
    compared = scored & (scored.sum(axis=1, keepdims=True) > 1)
    if not compared.any():
        return (
            "no prompt has two scored completions to compare. Have the rewards give a low score, and not None, to a "
            "bad completion, or raise `num_generations`."
        )
    if config.mask_truncated_completions and not (compared & ended(groups)).any():
        return _all_cut_off(config)
    return None


def _all_cut_off(config: RlooConfig) -> str:
    return (
        f"every scored completion is cut off at {config.max_completion_length} tokens, and "
        "`mask_truncated_completions` leaves those out. Raise `max_completion_length`, or check `stop_token`."
    )


def kl_runaway(history: History) -> str | None:
    """Warn if KL is huge, or grows for no gain in reward. A rise alone is what learning looks like."""
    config, kl, summed = history.config, history.recent("kl"), history.recent("kl_per_sequence")
    earlier = {name: values[-2 * LASTING : -LASTING] for name, values in history.last.items()}
    has_earlier = history.steps >= 2 * LASTING
    if config.target_kl is not None:
        if has_earlier and _all_above(summed, 2 * config.target_kl, *earlier["kl_per_sequence"]):
            return (
                f"KL runs away: it is {median(summed):.3g} nats a completion and rising, though `target_kl` is "
                f"{config.target_kl:g}. Beta, now {history.beta:.3g}, lags behind. Try `beta: {4 * history.beta:.2g}` "
                f"or `{_lower_learning_rate(config)}`."
            )
        return None
    start = history.initial("kl")[0] if config.reference.model_name_or_path else 0
    if _all_above(kl, start + 1) and _all_above(summed, 10):
        finding = "the reference finds such text very unlikely"
    elif (
        has_earlier
        and _all_above(kl, start + 0.25, 2 * median(earlier["kl"]))
        and fmean(history.recent("reward")) <= fmean(earlier["reward"])
    ):
        finding = f"it has doubled in {LASTING} steps, for no gain in reward"
    else:
        return None
    return (
        f"KL runs away: it is {median(kl):.2g} nats a token and {median(summed):.3g} a completion, and {finding}. "
        f"Try `beta: {4 * config.beta:.2g}`, a `target_kl`, or `{_lower_learning_rate(config)}`."
    )


def kl_negative(history: History) -> str | None:
    """Warn if KL stays negative, which means that the samples do not follow the policy."""
    config, kl = history.config, history.recent("kl")
    if not _all_below(kl, -0.01):
        return None
    if config.top_k or config.top_p < 1:
        remedy = "Set `top_k: 0` and `top_p: 1`, and lower `temperature` instead."
    elif config.mask_truncated_completions:
        remedy = "Only completions that end are counted. Try `mask_truncated_completions: false`."
    elif config.has_stale_samples:
        fresher = ["max_staleness: 0"] * bool(config.max_staleness) + _fewer_carried_steps(config)
        remedy = f"Older weights drew them. Try {_one_of(*fresher, _lower_learning_rate(config))}."
    else:
        remedy = "Try `dtype: float32` with `rollout.engine: native`, and without quantisation."
    return (
        f"KL has been negative for {LASTING} steps, at {median(kl):.2g} nats a token, so its penalty has become a "
        f"reward. A true KL is never negative: the samples do not follow the policy. {remedy}"
    )


def entropy_collapse(history: History) -> str | None:
    """Warn if entropy stays below a quarter of its initial value."""
    # Five steps, since a collapse may be well under way by the tenth.
    config, first, recent = history.config, history.initial("entropy", 5), history.measured("entropy", 5)
    if not _all_below(recent, median(first) / 4, *first):
        return None
    remedies = [_stronger_kl_penalty(config)]
    if isinstance(config, GrpoConfig):
        remedies = [f"entropy_coef: {max(2 * config.entropy_coef, 0.001):.2g}", *remedies * bool(config.beta)]
        # DAPO's higher bound lets unlikely tokens grow. With one update for each rollout, no bound is ever reached.
        clips_tokens = config.loss_type in ("dapo", "grpo", "dr_grpo") and config.importance_sampling_level == "token"
        if clips_tokens and config.updates_per_step > 1 and config.epsilon_high is None and not config.loss_func:
            remedies.insert(0, f"epsilon_high: {1.4 * config.epsilon:.2g}")
    return (
        f"Entropy has collapsed, from {median(first):.2g} to {median(recent):.2g} nats a token, so a prompt's "
        "completions are nearly alike and the policy has stopped exploring. "
        f"Try {_one_of(*remedies, _lower_learning_rate(config))}."
    )


def length_drift(history: History) -> str | None:
    """Warn if completions stay much longer or shorter than they were at the start."""
    config, metric = history.config, "completions/mean_length"
    first, recent = history.initial(metric), history.recent(metric, FIRST_STEPS)
    # A policy that is penalised for rambling on is meant to get shorter.
    learns_to_end = config.missing_eos_penalty and fmean(history.initial("completions/clipped_ratio")) > 0.5
    if _all_above(recent, median(first) * 1.5, *first):
        verb, kind = "grown", "long"
    elif _all_below(recent, median(first) / 1.5, *first) and not learns_to_end:
        verb, kind = "shrunk", "short"
    else:
        return None
    remedy = _stronger_kl_penalty(config)
    if verb == "grown" and config.loss_type == "grpo":  # a mean over its own tokens spares a long, wrong completion
        remedy = "loss_type: dr_grpo"
    return (
        f"Completions have {verb} from {median(first):.3g} to {median(recent):.3g} tokens. If you did not mean that, "
        f"the reward may simply favour {kind} ones. Add a reward for length to `reward_funcs`, "
        f"or try `{remedy}`."
    )


def never_ending(history: History) -> str | None:
    """Warn if most completions are truncated.

    A base model that continues a text for a few tokens is exempt: it is not meant to come to an end.
    """
    config, metric = history.config, "completions/clipped_ratio"
    share, limit = history.pooled(metric), config.max_completion_length
    if not (share >= 2 / 3 and (config.stop_token or config.stop_token_id or config.stop_strings)):
        return None
    relies_on_it = config.missing_eos_penalty or config.mask_truncated_completions or config.reward_append_eos
    has_custom_stop = config.stop_token != ["eos"] or config.stop_token_id or config.stop_strings
    used_to_end = share - fmean(history.initial(metric)) >= 1 / 3
    if not (relies_on_it or has_custom_stop or used_to_end or history.conversational or limit > _SHORT_COMPLETION):
        return None
    effect = "give no gradient" if config.mask_truncated_completions else "are scored unfinished"
    remedy = (
        "check `stop_token`" if config.missing_eos_penalty or not config.has_rewards else "`missing_eos_penalty: 1`"
    )
    if isinstance(config, GrpoConfig) and config.multi_objective_aggregation == "normalize_then_sum":
        remedy = "a reward function that favours completions that end"  # it takes no penalty on the sum
    return (
        f"Most completions never end: {share:.0%} are cut off at {limit} tokens, and {effect}. "
        f"Try `max_completion_length: {2 * limit}`, or {remedy}."
    )


def no_reward_spread(history: History) -> str | None:
    """Warn if most groups are flat: all of their completions have the same score."""
    config, share = history.config, history.pooled("frac_reward_zero_std")
    # RLOO's groups of two are often flat by chance, and dynamic sampling makes up for a good many flat ones.
    is_grpo = isinstance(config, GrpoConfig)
    if not share >= (0.75 if is_grpo and config.num_generations > 2 and not config.dynamic_sampling else 0.9):
        return None
    larger_groups = f"num_generations: {2 * config.num_generations}"
    can_redraw = not config.dynamic_sampling and bool(config.rollout.tokens_per_step or not config.max_staleness)
    settings = ["dynamic_sampling: true"] * (is_grpo and can_redraw)
    # The sum of several rewards may reach the default threshold by the format alone.
    tells_solved = config.reward_count == 1 or config.pass_threshold != DEFAULT_THRESHOLD
    if tells_solved and history.pooled("solved/always") > 2 / 3 * share:
        cause = "Most of them reach `pass_threshold` every time, so the prompts may be too easy"
        settings += ["retire_pass_rate: 0.9"] * (not config.retire_pass_rate)
        remedy = _one_of(*settings, larger_groups, "harder prompts")
    else:
        cause = "The prompts may be too hard or too easy, or the reward too coarse"
        if tells_solved and history.pooled("solved/never") > 2 / 3 * share:
            cause = "Most of them never reach `pass_threshold`, so the prompts may be too hard or the reward too coarse"
        remedy = _one_of(*settings, larger_groups, "a higher `temperature`", "a reward with partial credit")
    return (
        f"In {share:.0%} of the groups all completions get the same score, so there is nothing to learn from them. "
        f"{cause}. Try {remedy}."
    )


def mostly_clipped(history: History) -> str | None:
    """Warn if the updates after a rollout's first lose much of their gradient to clipping."""
    config, shares = history.config, history.measured(_CLIPPED)
    if not _all_above(shares, _MOSTLY_CLIPPED):
        return None
    by_token = isinstance(config, GrpoConfig) and config.importance_sampling_level == "token"
    key = "num_iterations" if config.num_iterations > 1 else "num_mini_batches"
    remedies = [_lower_learning_rate(config), f"{key}: {getattr(config, key) // 2}"]
    if isinstance(config, GrpoConfig) and config.loss_type == "cispo":
        effect = "have their weight capped"
        remedies.append(f"epsilon_high: {2 * config.cispo_cap:g}")
    else:
        effect = "are clipped, and give no gradient"
        remedies += [f"epsilon: {2 * config.epsilon:g}"] * (config.epsilon < 0.2 and config.epsilon_high is None)
    return (
        f"After a rollout's first update, about {median(shares):.0%} of the {'tokens' if by_token else 'completions'} "
        f"with an advantage {effect}. The policy moves too far for the later updates. Try {_one_of(*remedies)}."
    )


def sampler_drift(history: History) -> str | None:
    """Warn if the sampler's log-probs stay far from the trainer's, or have moved away from them."""
    config, first, recent = history.config, median(history.initial(_MISMATCH)), history.measured(_MISMATCH)
    uses_vllm, has_grown = config.rollout.engine == "vllm", _all_above(recent, _GROWN_MISMATCH, 2 * first)
    if uses_vllm and (config.top_k or config.top_p < 1):  # vLLM gives its log-probs after those
        return None
    if not (has_grown or _all_above(recent, _LARGE_MISMATCH)):
        return None
    remedies = []
    if isinstance(config, GrpoConfig) and not config.vllm_importance_sampling_correction:
        remedies += ["vllm_importance_sampling_correction: true"] * (uses_vllm or config.has_stale_samples)
    remedies += [f"max_staleness: {config.max_staleness // 2}"] * bool(config.max_staleness)
    remedies += _fewer_carried_steps(config)
    remedies += ["rollout.engine: native"] * uses_vllm + ["dtype: float32"] * (config.dtype != "float32")
    return (
        f"Sampler and trainer {'have drifted' if has_grown else 'are far'} apart: their log-probs differ by "
        f"{median(recent):.2g} a token{f', from {first:.2g} at the start' * has_grown}. The samples no longer follow "
        f"the policy, so the gradient is biased or noisy. Try {_one_of(*remedies, _lower_learning_rate(config))}."
    )


CHECKS: tuple[Callable[[History], str | None], ...] = (
    kl_runaway,
    kl_negative,
    entropy_collapse,
    length_drift,
    never_ending,
    no_reward_spread,
    mostly_clipped,
    sampler_drift,
)
# A student is meant to take on its teacher's length and entropy, and it learns from flat groups too.
DISTILLATION_CHECKS = (kl_negative, never_ending, mostly_clipped, sampler_drift)


@dataclass(frozen=True)
class EvalScores:
    """One held-out reward's scores of an evaluation's completions (`judged`), and their training scores."""

    step: int
    judged: Sequence[float]
    rewarded: Sequence[float]


def reward_gamed(
    eval_reward: str, peak: EvalScores, latest: EvalScores, num_evaluations: int, config: RlooConfig
) -> str | None:
    """Warn if the training reward has risen since `peak` while a held-out reward has fallen.

    `peak` is the held-out reward's best of the `num_evaluations` earlier evaluations. All have the same prompts and
    seeds, so completions are compared in pairs. Test k has the share 1 / (k (k + 1)) of the false warnings, and splits
    that among the k evaluations that might have been the peak.
    """
    needed = -NormalDist().inv_cdf(_FALSE_WARNINGS_PER_EVAL_REWARD / (num_evaluations**2 * (num_evaluations + 1)))
    if not (_rise(latest.judged, peak.judged) >= needed and _rise(peak.rewarded, latest.rewarded) >= 2):
        return None
    reward, judged = (
        f"from {np.nanmean(before):.3g} to {np.nanmean(after):.3g}"
        for before, after in ((peak.rewarded, latest.rewarded), (peak.judged, latest.judged))
    )
    stopping = "" if config.early_stopping_patience else ", and `early_stopping_patience: 3` to keep the best model"
    return (
        f"The policy seems to game its reward. Since step {peak.step}, the training reward on held-out prompts rose "
        f"{reward}, while the held-out reward `{eval_reward}` fell {judged}. Read eval_completions.jsonl. "
        f"Try `{_stronger_kl_penalty(config)}`{stopping}."
    )


def _rise(before: Sequence[float], after: Sequence[float]) -> float:
    """Measure a rise in standard errors: sum(d) / sqrt(sum(d^2)) over the pairs' differences d.

    That treats each sign as a coin toss. Unlike Student's t it stays small for a few pairs that happen to agree, as
    those of a yes-or-no reward may.
    """
    differences = np.subtract(after, before)
    return float(np.nansum(differences) / (math.sqrt(np.nansum(differences**2)) or math.inf))


def _clipped_share(metrics: Mapping[str, float], config: RlooConfig) -> float:
    """Estimate the share that is clipped, of what can be: neither a rollout's first update nor a flat group can."""
    clipped = metrics.get("cispo_clip_ratio", metrics.get("clip_ratio/region_mean", math.nan))
    possible = 1 - 1 / config.updates_per_step
    # Dynamic sampling has dropped the flat groups, and KL in RLOO's reward gives them advantages.
    if isinstance(config, DistillConfig):  # every token has an advantage
        return min(clipped / possible, 1.0) if possible else math.nan
    if not config.dynamic_sampling and (isinstance(config, GrpoConfig) or not config.beta):
        possible *= 1 - metrics.get("frac_reward_zero_std", 0.0)
    elif metrics.get("dynamic_sampling/kept_groups") == 0:
        possible = 0
    return min(clipped / possible, 1.0) if possible else math.nan


def _all_above(values: Sequence[float], *levels: float) -> bool:
    return all(value > level for level in levels for value in values)


def _all_below(values: Sequence[float], *levels: float) -> bool:
    return all(value < level for level in levels for value in values)


def _stronger_kl_penalty(config: RlooConfig) -> str:
    """Suggest the setting that holds the policy nearer to its reference."""
    if isinstance(config, DistillConfig):
        return f"distill_weight: {2 * config.distill_weight:.2g}"
    if config.target_kl is not None:
        return f"target_kl: {config.target_kl / 2:.2g}"
    start = 0.01 if isinstance(config, GrpoConfig) else RlooConfig.model_fields["beta"].default
    return f"beta: {2 * config.beta or start:.2g}"


def _fewer_carried_steps(config: RlooConfig) -> list[str]:
    tokens = config.rollout.tokens_per_step
    return [f"rollout.tokens_per_step: {2 * tokens}"] if tokens else []


def _lower_learning_rate(config: RlooConfig) -> str:
    return f"learning_rate: {config.learning_rate / 3:.1e}"


def _one_of(*remedies: str) -> str:
    """List remedies as alternatives. One with a colon is a setting."""
    *others, last = (f"`{remedy}`" if ":" in remedy else remedy for remedy in remedies)
    return f"{', '.join(others)} or {last}" if others else last


def _with_nans(stored: Any) -> list[float]:
    """Restore the NaNs of a stored list, which JSON has as null."""
    return [math.nan if value is None else value for value in stored]
