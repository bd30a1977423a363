"""The coordinator's state of an RL run: its metrics, its logged samples and its adaptive `beta`."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from rloom import records
from rloom.algorithms.rl.health import HealthMonitor, HealthWarning, why_unscored
from rloom.algorithms.rl.prompt_selection import PromptSampler
from rloom.config.distill import DistillConfig
from rloom.config.rloo import ObjectiveSettings, RlooConfig
from rloom.data.folders import source_label
from rloom.data.prompts import PromptSet
from rloom.episodes.metrics import EnvironmentCheck, episode_counts, episode_metrics, transcript
from rloom.errors import RunError
from rloom.records import Group, PerSample, TokenLogprobs, TrainStepOutput
from rloom.rewards import pass_rates
from rloom.rewards.functions import TRUNCATED, ScoredGroups, Scores, TrainerState, join_scores
from rloom.rollout.partial import unfinished_tokens
from rloom.runs.reports import Report, prompt_excerpt, response_excerpt
from rloom.runs.score_table import by_set, score_table
from rloom.runs.state import BestMetric, TrainState

log = logging.getLogger(__name__)

# Mean gaps per token between sampler and trainer that rounding no longer explains.
_EXACT_MISMATCH, _ROUNDED_MISMATCH = 0.01, 0.25

# What a step without groups reports as NaN, since callbacks may count on finding it.
_UNMEASURED = ("reward", "reward_std", "loss", "entropy", "completions/mean_length", "staleness")
_UNMEASURED_KL = ("kl", "kl_per_sequence")

_MAX_KL_ERROR = 0.2
# KL may stay below its target for a thousand steps. Beta would then be too small to come back in time.
_MAX_BETA_FACTOR = 100


@dataclass(frozen=True)
class RolloutReport(Report):
    """The report of an RL step or evaluation: its metrics, with the groups and scores behind them."""

    groups: Sequence[Group]
    scores: Scores
    advantages: PerSample | None = None  # None in an evaluation
    logged_groups: int | None = None  # None: all
    judged: Scores | None = None  # the held-out rewards' scores, in an evaluation that has any
    warnings: Sequence[HealthWarning] = ()  # a step's, with those of its evaluation
    kl: PerSample | None = None  # summed over each completion
    sets: Sequence[str] = ()  # each group's, in an evaluation on several
    pass_threshold: float = pass_rates.DEFAULT_THRESHOLD

    def headline(self, prefix: str = "") -> str:
        if not self.groups:
            return f"no group has ended, {self.metrics['rollout/carried_groups']} go on"
        kl = self.metrics.get(f"{prefix}kl")
        names = pass_rates.named_rewards(self.scores)
        line = "".join(f"{name} {_mean(self.scores.by_reward[name]):z.3f}  " for name in names) + "total " * bool(names)
        line += f"reward {self.metrics[f'{prefix}reward']:.3f}" if self.scores.by_reward else ""
        line = f"{line}  kl {kl:z.4f}".lstrip() if kl is not None else line
        eval_rewards = self.judged.by_reward if self.judged else {}
        return line + "".join(f"  held-out {name} {_mean(values):.3f}" for name, values in eval_rewards.items())

    def table(self) -> list[dict[str, str]]:
        verifiable = pass_rates.verifiable(self.scores, self.pass_threshold)
        if not (self.scores.by_reward and (verifiable or self.sets)):
            return []
        return score_table(by_set(self.metrics), pass_rates.named_rewards(self.scores), verifiable)

    def first_completion(self, group: int) -> str:
        return response_excerpt(self.groups[group].completions[0].text, self.scores.total[group, 0])

    def samples(self, count: int) -> list[dict[str, str]]:
        return [
            {
                "prompt": prompt_excerpt(group.completions[0].prompt_content(group.prompt)),
                "completion": response_excerpt(group.completions[0].text),
                "reward": f"{self.scores.total[number, 0]:.2f}",
            }
            for number, group in enumerate(self.groups[:count])
        ]

    def logged_rows(self) -> dict[str, Iterator[dict[str, Any]]]:
        limit = None if self.logged_groups is None else self.logged_groups * self.scores.total.shape[1]
        warnings = {"warnings.jsonl": map(asdict, self.warnings)} if self.warnings else {}
        return {"completions.jsonl": itertools.islice(self._sample_rows(), limit), **warnings}

    def _sample_rows(self) -> Iterator[dict[str, Any]]:
        for flat, index in enumerate(np.ndindex(self.scores.total.shape)):
            group = self.groups[index[0]]
            completion = group.completions[index[1]]
            row = {
                "step": self.step,
                "prompt": group.prompt.content,
                "completion": completion.text,
                "reward": self.scores.total[index],
                **({} if self.advantages is None else {"advantage": self.advantages[index]}),
                **({} if self.kl is None else {"kl": self.kl[index]}),
                "row": group.prompt.row,
                **({"set": self.sets[index[0]]} if self.sets else {}),
                "ended": completion.ended,
                **transcript(completion),
                "version": group.version,
                "rewards": {name: values[index] for name, values in self.scores.by_reward.items()},
            }
            extras = {name: values[flat] for name, values in self.scores.columns.items()}
            if self.judged:
                row["judges"] = {name: values[index] for name, values in self.judged.by_reward.items()}
                extras |= {f"judges/{name}": values[flat] for name, values in self.judged.columns.items()}
            yield row | ({"extra": extras} if extras else {})


class RLState(TrainState):
    """The training state of an RL run, which adds the adaptive `beta` and the health monitor."""

    config: RlooConfig
    beta: float  # for the next step

    def __init__(
        self,
        config: RlooConfig,
        prompts: PromptSet,
        evaluates: bool,
        eval_reward: str | None = None,
        conversational: bool = False,
    ) -> None:
        """If `eval_reward` names a held-out reward, its score says which evaluation was the best."""
        self._conversational, self._train = conversational, prompts
        self.prompt_sampler = PromptSampler(prompts, config)
        self._has_warned_of_rounds = False
        # A recovery leaves this alone, so steps that are done again repeat no warning.
        self._logged_warning_kinds: set[str] = set()
        best_metric = BestMetric(f"eval_judges/{eval_reward}/mean" if eval_reward else "eval_reward")
        if isinstance(config, DistillConfig) and not (eval_reward or config.reward_count):
            best_metric = BestMetric("eval_kl", -1)
        super().__init__(
            config,
            Fraction(len(prompts.prompts), config.prompts_per_step),
            evaluates,
            "completions/tokens",
            best_metric,
        )
        self._logged_groups = config.num_logged_groups
        self._uses_vllm = config.rollout.engine == "vllm"
        # vLLM gives its log-probs after `top_k` and `top_p`.
        self._same_distribution = not (self._uses_vllm and (config.top_k or config.top_p < 1))
        self._has_warned_of_sampler = False
        self._silent_rewards: set[str] = set()  # that a warning has named
        self._environments = EnvironmentCheck()

    def state_dict(self) -> dict[str, Any]:
        drawn = self.prompt_sampler.state_dict()
        return (
            super().state_dict()
            | ({"prompts": drawn} if drawn else {})
            | {
                "beta": {"start": self.config.kl_coef, "next": self.beta},
                "watch": self._health.state(),
                "unscored": {"in_a_row": self._unscored_in_a_row, "always": self._never_scored},
            }
        )

    def restore(self, state: Mapping[str, Any], same_folder: bool = True) -> None:
        super().restore(state, same_folder)
        config, stored = self.config, state.get("beta", {})
        # A run that resumes with another `beta`, or without `target_kl`, uses the configured `beta`.
        self.beta = stored["next"] if config.target_kl and stored.get("start") == config.beta else config.kl_coef
        self.prompt_sampler.restore(state.get("prompts"), self.summary.get("steps", 0))
        self._health = HealthMonitor(config, self._conversational, state.get("watch"))
        unscored = state.get("unscored") or self._unscored_by_summary()
        self._unscored_in_a_row: int = unscored["in_a_row"]
        self._never_scored: bool = unscored["always"]
        self._unscored_reason: str | None = None  # of the last step
        self._pending_warnings: list[HealthWarning] = []
        if not same_folder:  # they are in the other run's log
            self._health.forget_warnings()

    def _unscored_by_summary(self) -> dict[str, Any]:
        """Return what the summary tells of unscored steps, for a new run or a checkpoint that does not count them."""
        steps, size = self.summary.get("steps", 0), self.config.prompts_per_step * self.config.num_generations
        always = self.summary.get("total_unscored", 0) == steps * size
        return {"in_a_row": steps * always, "always": always}

    def check_scored(self, step: int, parts: Sequence[ScoredGroups], carried: Sequence[Group] = ()) -> None:
        """Raise if this step makes `max_unscored_steps` in a row, or ends a run in which nothing was ever scored.

        Call it before the update. No checkpoint then holds the step, so a resumed run meets it again.
        """
        finished = [group for part in parts for group in part.groups]
        self._environments.check(finished, step == 1, [group for group in carried if group.age == 1])
        if (reason := why_unscored(parts, self.config)) is None:
            return
        if self._never_scored and step == self.steps:
            raise RunError(f"No step of the run had a scored completion to train on. In step {step}, {reason}")
        if parts and (count := self._unscored_in_a_row + 1) >= self.config.max_unscored_steps:
            raise RunError(
                f"{count} steps in a row had no scored completion to train on (`max_unscored_steps`). "
                f"In step {step}, {reason}"
            )

    def forget_evaluations(self) -> None:
        super().forget_evaluations()
        self._health.forget_evaluations()

    def record_evaluation(self, report: Report) -> None:
        assert isinstance(report, RolloutReport)
        super().record_evaluation(report)
        if report.judged:
            self._pending_warnings = self._health.after_evaluation(
                report.step, report.scores.total, report.judged.by_reward
            )

    def record_step(self, report: Report) -> Report:
        assert isinstance(report, RolloutReport)
        dropped = len(report.groups) - int(report.metrics.get("dynamic_sampling/kept_groups", len(report.groups)))
        retired = self.prompt_sampler.finish_step(report.step, report.groups, report.scores.total, dropped)
        measured = {name: self.summary[name] for name in (*_UNMEASURED, *_UNMEASURED_KL) if name in self.summary}
        report = super().record_step(replace(report, metrics=report.metrics | retired))
        assert isinstance(report, RolloutReport)
        self.summary |= {} if report.groups else measured
        if self._never_scored and self.is_out_of_patience:
            raise RunError(
                f"The run stops early, and no step had a scored completion to train on. In step {report.step}, "
                f"{self._unscored_reason}"
            )
        metrics = report.metrics
        if (report.step == self.steps or self.is_out_of_patience) and metrics.get("rollout/carried_groups"):
            log.info(
                "The run ends with %d unfinished groups, which are not trained on. If it is extended, they go on.",
                metrics["rollout/carried_groups"],
            )
        if self.config.mask_truncated_completions and metrics.get("completions/clipped_ratio") == 1:
            metrics = metrics | dict.fromkeys(("kl", "kl_per_sequence", "entropy"), math.nan)  # 0 for want of tokens
        self.beta = next_beta(self.beta, metrics.get("kl_per_sequence", math.nan), self.config)
        warnings, self._pending_warnings = self._pending_warnings, []
        warnings += self._health.after_step(report.step, metrics) if report.groups else []
        for warning in warnings:
            if warning.kind not in self._logged_warning_kinds:
                log.warning("%s", warning.message)
            self._logged_warning_kinds.add(warning.kind)
        return replace(report, warnings=warnings)

    def trainer_state(self, finished_steps: int) -> TrainerState:
        """Return the progress of the run, as reward functions receive it."""
        return TrainerState(finished_steps, self.steps, self.epoch(finished_steps))

    def evaluation_report(
        self,
        step: int,
        scored: ScoredGroups,
        logprobs: TokenLogprobs | None,
        eval_scores: Scores | None,
        held_out: PromptSet,
    ) -> RolloutReport:
        """Build an evaluation's report, with the metrics of all held-out prompts and of each of several sets."""
        groups, scores, kl = scored.groups, scored.scores, None
        metrics = _rollout_metrics(groups, scores)
        if logprobs is not None and scored.ref_logprobs is not None:
            kl = logprobs.sums(groups) - scored.ref_logprobs.sums(groups)
            metrics |= {
                "kl": float(kl.sum() / max(1, records.lengths(groups).sum())),
                "kl_per_sequence": float(kl.mean()),
            }
        if eval_scores is not None:
            metrics |= {
                f"judges/{name}": value
                for name, value in (eval_scores.metrics | _per_reward_metrics(eval_scores)).items()
            }
        eval_metrics = {f"eval_{name}": value for name, value in metrics.items()}
        sets = [held_out.source_of(group.prompt) for group in groups] if len(held_out.first_rows) > 1 else []
        threshold = self.config.pass_threshold
        for name, value in pass_rates.evaluation_metrics(scores, threshold, sets).items() if scores.by_reward else ():
            eval_metrics.setdefault(name, value)  # a reward function may have logged the name
        return RolloutReport(
            step, eval_metrics, groups, scores, judged=eval_scores, kl=kl, sets=sets, pass_threshold=threshold
        )

    def empty_step_report(self, step: int, carried: Sequence[Group]) -> RolloutReport:
        """Build the report of a step of partial rollouts in which no group has ended."""
        self._unscored_reason = why_unscored([], self.config)
        metrics = dict.fromkeys(_UNMEASURED + _UNMEASURED_KL * self.config.has_reference, math.nan)
        metrics |= {"grad_norm": 0.0, "completions/tokens": 0, "num_tokens": self.tokens_after(0)}
        scores = Scores(np.empty((0, self.config.num_generations)), {})
        return RolloutReport(step, metrics | _carry_over_metrics([], carried), [], scores, scores.total)

    def step_report(
        self, step: int, parts: Sequence[ScoredGroups], output: TrainStepOutput, carried: Sequence[Group] = ()
    ) -> RolloutReport:
        """Build a step's report from its scored parts, the trainer's output and the groups that it left unfinished."""
        shards, scored = [part.groups for part in parts], [part.scores for part in parts]
        groups, scores = records.join_shards(shards), join_scores(shards, scored)
        metrics = _rollout_metrics(groups, scores) | output.metrics
        for name, share in pass_rates.solved_shares(scores, self.config.pass_threshold).items():
            metrics.setdefault(name, share)
        metrics |= self._selection_metrics(step, parts, groups, scores)
        metrics |= _carry_over_metrics(groups, carried) if self.config.rollout.tokens_per_step else {}
        self._unscored_reason = why_unscored(parts, self.config)
        self._unscored_in_a_row = self._unscored_in_a_row + 1 if self._unscored_reason else 0
        self._never_scored &= self._unscored_reason is not None
        metrics["staleness"] = step - 1 - float(np.mean([group.version for group in groups]))
        effect = "learn from the teacher alone" if isinstance(self.config, DistillConfig) else "no gradient"
        self._count(
            "completions/unscored", "total_unscored", metrics, f"completions got no reward at all, and so {effect}"
        )
        self._count(
            TRUNCATED,
            "total_reward_model_truncated",
            metrics,
            "inputs lost their start to the reward model's length limit",
        )
        self._check_silent_rewards(step, scores)
        has_same_weights = not (metrics["staleness"] and self.summary.get("num_tokens"))  # or none were trained yet
        if has_same_weights and self._same_distribution:
            self._check_sampler_mismatch(metrics["sampling/sampling_logp_difference/mean"])
        prompt_tokens = sum(len(group.prompt.token_ids) * len(group.completions) for group in groups)
        metrics["num_tokens"] = self.tokens_after(prompt_tokens + metrics["completions/tokens"])
        return RolloutReport(step, metrics, groups, scores, output.advantages, self._logged_groups, kl=output.kl)

    def _selection_metrics(
        self, step: int, parts: Sequence[ScoredGroups], groups: Sequence[Group], scores: Scores
    ) -> dict[str, float]:
        """Compute what dynamic sampling kept, and the reward on each source that is mixed in."""
        config, metrics = self.config, dict[str, float]()
        if config.dynamic_sampling:
            kept = sum(int(part.kept.sum()) for part in parts if part.kept is not None)
            metrics |= {"dynamic_sampling/sampled_groups": len(groups), "dynamic_sampling/kept_groups": kept}
            if kept < config.prompts_per_step and not (config.rollout.tokens_per_step or self._has_warned_of_rounds):
                log.warning(
                    "Step %d trains on %d of %d groups, since the others were flat in all %d rounds. The metric "
                    "`dynamic_sampling/kept_groups` counts them. To fill the steps, raise `max_sampling_rounds`.",
                    *(step, kept, config.prompts_per_step, config.max_sampling_rounds),
                )
                self._has_warned_of_rounds = True
        names = np.array([self._train.source_of(group.prompt) for group in groups] if config.dataset_weights else [])
        for number, name in enumerate(self._train.first_rows if config.dataset_weights else ()):
            metrics[f"sources/{number}_{source_label(name)}/reward"] = _mean(scores.total[names == name])
        return metrics

    def _count(self, name: str, total: str, metrics: dict[str, float], meaning: str) -> None:
        count = int(metrics.get(name, 0))
        if count and not self.summary.get(total):
            log.warning("%d %s. The metric `%s` counts them from here on.", count, meaning, name)
        self.summary[total] = self.summary.get(total, 0) + count

    def _check_silent_rewards(self, step: int, scores: Scores) -> None:
        """Warn once of a reward that has no opinion of a whole step, which the other rewards' scores would hide."""
        for name, values in scores.by_reward.items():
            if name not in self._silent_rewards and np.isnan(values).all():
                log.warning("The reward `%s` gave None or NaN for every completion of step %d.", name, step)
                self._silent_rewards.add(name)

    def _check_sampler_mismatch(self, mismatch: float) -> None:
        if self._uses_vllm and mismatch > _ROUNDED_MISMATCH:  # importance weights would make this look like a slow run
            raise RunError(
                f"vLLM and the trainer differ by {mismatch:.2g} per token in log-prob, with the same weights. So vLLM "
                "does not run or does not update this model properly. Use `rollout.engine: native`."
            )
        exact = self.config.dtype == "float32" and not self.config.load_in_8bit
        if mismatch > (_EXACT_MISMATCH if exact else _ROUNDED_MISMATCH):
            if not self._has_warned_of_sampler:
                log.warning(
                    "Sampler and trainer differ by %.2g per token in log-prob, so the samples do not follow the policy "
                    "and the gradient is biased. %s",
                    mismatch,
                    "The sampler may not suit this architecture." if exact else "Try `dtype: float32`, without int8.",
                )
            self._has_warned_of_sampler = True


def next_beta(beta: float, kl: float, config: ObjectiveSettings) -> float:
    """Adapt `beta` to `target_kl`, with the proportional controller of Ziegler et al. 2019.

    The result is beta (1 + gain clip(KL / target - 1, -0.2, 0.2)), with the KL of the step that was trained at `beta`.
    """
    if config.target_kl is None or not math.isfinite(kl):
        return beta
    error = min(max(kl / config.target_kl - 1, -_MAX_KL_ERROR), _MAX_KL_ERROR)
    return min(
        max(beta * (1 + config.target_kl_gain * error), config.beta / _MAX_BETA_FACTOR), config.beta * _MAX_BETA_FACTOR
    )


def _rollout_metrics(groups: Sequence[Group], scores: Scores) -> dict[str, float]:
    """Compute the metrics that training and evaluation share, under TRL's names."""
    lengths, ended = records.lengths(groups), records.ended(groups)
    tokens, failed = int(lengths.sum()), records.failed(groups)
    lengths, ended = (lengths, ended | True) if failed.all() else (lengths[~failed], ended[~failed])  # none was cut off
    metrics = {}
    if scores.by_reward:  # distillation may have none
        metrics = {"reward": _mean(scores.total), "reward_std": _std(scores.total)}
        metrics |= {f"rewards/{name}": value for name, value in _per_reward_metrics(scores).items()}
        metrics["frac_reward_zero_std"] = float(np.mean([not _std(group) > 1e-8 for group in scores.total]))
        metrics["completions/unscored"] = int(np.isnan(scores.total).sum())
    metrics |= episode_metrics(episode_counts(c for group in groups for c in group.completions))
    return (
        scores.metrics
        | metrics
        | {
            "completions/mean_length": float(lengths.mean()),
            "completions/min_length": int(lengths.min()),
            "completions/max_length": int(lengths.max()),
            "completions/clipped_ratio": float(1 - ended.mean()),
            "completions/mean_terminated_length": _mean(np.where(ended, lengths, np.nan)),
            "completions/tokens": tokens,
        }
    )


def _carry_over_metrics(finished: Sequence[Group], carried: Sequence[Group]) -> dict[str, float]:
    """Compute the metrics of a partial rollout. The ages are those of the groups that it has finished."""
    ages = np.array([group.age for group in finished], float)
    return {
        "rollout/finished_groups": len(finished),
        "rollout/carried_groups": len(carried),
        "rollout/carried_tokens": sum(map(unfinished_tokens, carried)),
        "rollout/mean_age": _mean(ages),
        "rollout/max_age": max(ages.tolist(), default=math.nan),
    }


def _per_reward_metrics(scores: Scores) -> dict[str, float]:
    metrics = {}
    for name, values in scores.by_reward.items():
        metrics[f"{name}/mean"], metrics[f"{name}/std"] = _mean(values), _std(values)
        metrics[f"{name}/missing"] = int(np.isnan(values).sum())
    return metrics


def _mean(values: PerSample) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


def _std(values: PerSample) -> float:
    known = values[~np.isnan(values)]
    return float(known.std(ddof=1)) if len(known) > 1 else np.nan
