"""The figures and samples of an RLOO run."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from rloom import records
from rloom.config.rloo import RlooConfig
from rloom.errors import RunError
from rloom.records import Group, PerSample
from rloom.rewards.functions import TrainerState
from rloom.rewards.scores import TRUNCATED, Scores, join_scores
from rloom.rloo.adaptive_beta import next_beta
from rloom.rloo.lesson import Lesson
from rloom.rloo.watch import Alarm, Watch
from rloom.runs.best import Goal
from rloom.runs.journal import Journal
from rloom.runs.reports import Report, prompt_excerpt, response_excerpt

log = logging.getLogger(__name__)

# Mean gaps per token between sampler and trainer that rounding no longer explains.
_EXACT_MISMATCH, _ROUNDED_MISMATCH = 0.01, 0.25


@dataclass(frozen=True)
class RolloutReport(Report):
    groups: Sequence[Group]
    scores: Scores
    advantages: PerSample | None = None  # None in an evaluation
    logged_groups: int | None = None  # None: all
    judged: Scores | None = None  # in an evaluation with judges
    warnings: Sequence[Alarm] = ()  # a step's, with those of its evaluation
    kl: PerSample | None = None  # summed over each completion

    def headline(self, prefix: str = "") -> str:
        kl = self.metrics.get(f"{prefix}kl")
        line = f"reward {self.metrics[f'{prefix}reward']:.3f}" + ("" if kl is None else f"  kl {kl:z.4f}")
        judges = self.judged.by_reward if self.judged else {}
        return line + "".join(f"  judge {name} {_mean(values):.3f}" for name, values in judges.items())

    def first_completion(self, group: int) -> str:
        return response_excerpt(self.groups[group].completions[0].text, self.scores.total[group, 0])

    def samples(self, count: int) -> list[dict[str, str]]:
        return [
            {"prompt": prompt_excerpt(group.prompt.content), "(reward) completion": self.first_completion(number)}
            for number, group in enumerate(self.groups[:count])
        ]

    def logged_rows(self) -> dict[str, Iterator[dict[str, Any]]]:
        most = None if self.logged_groups is None else self.logged_groups * self.scores.total.shape[1]
        warnings = {"warnings.jsonl": map(asdict, self.warnings)} if self.warnings else {}
        return {"completions.jsonl": itertools.islice(self._sample_rows(), most), **warnings}

    def _sample_rows(self) -> Iterator[dict[str, Any]]:
        for flat, at in enumerate(np.ndindex(self.scores.total.shape)):
            group = self.groups[at[0]]
            completion = group.completions[at[1]]
            row = {
                "step": self.step,
                "prompt": group.prompt.content,
                "completion": completion.text,
                "reward": self.scores.total[at],
                **({} if self.advantages is None else {"advantage": self.advantages[at]}),
                **({} if self.kl is None else {"kl": self.kl[at]}),
                "row": group.prompt.row,
                "ended": completion.ended,
                "version": group.version,
                "rewards": {name: values[at] for name, values in self.scores.by_reward.items()},
            }
            extras = {name: values[flat] for name, values in self.scores.columns.items()}
            if self.judged:
                row["judges"] = {name: values[at] for name, values in self.judged.by_reward.items()}
                extras |= {f"judges/{name}": values[flat] for name, values in self.judged.columns.items()}
            yield row | ({"extra": extras} if extras else {})


class RolloutJournal(Journal):
    config: RlooConfig
    beta: float  # for the next step

    def __init__(
        self, config: RlooConfig, prompts: int, evaluates: bool, judge: str | None = None, conversational: bool = False
    ) -> None:
        """If there is a `judge`, its score says which evaluation was the best."""
        self._conversational = conversational
        self._said: set[str] = set()  # a recovery leaves it alone, so steps that are done again repeat no warning
        goal = Goal(f"eval_judges/{judge}/mean" if judge else "eval_reward")
        super().__init__(config, Fraction(prompts, config.prompts_per_step), evaluates, "completions/tokens", goal)
        self._logged_groups = config.num_logged_groups
        self._uses_vllm = config.rollout.engine == "vllm"
        # vLLM gives its log-probs after `top_k` and `top_p`.
        self._same_distribution = not (self._uses_vllm and (config.top_k or config.top_p < 1))
        self._has_warned_of_sampler = False

    def state(self) -> dict[str, Any]:
        return super().state() | {"beta": {"start": self.config.beta, "next": self.beta}, "watch": self._watch.state()}

    def restore(self, state: Mapping[str, Any], is_own: bool = True) -> None:
        super().restore(state, is_own)
        config, stored = self.config, state.get("beta", {})
        # Whoever goes on with another `beta`, or without `target_kl`, means that one.
        self.beta = stored["next"] if config.target_kl and stored.get("start") == config.beta else config.beta
        self._watch = Watch(config, self._conversational, state.get("watch"))
        self._alarms: list[Alarm] = []
        if not is_own:  # they are in the other run's log
            self._watch.forget_alarms()

    def forget_evaluations(self) -> None:
        super().forget_evaluations()
        self._watch.forget_evaluations()

    def record_evaluation(self, report: Report) -> None:
        assert isinstance(report, RolloutReport)
        super().record_evaluation(report)
        if report.judged:
            self._alarms = self._watch.after_evaluation(report.step, report.scores.total, report.judged.by_reward)

    def record_step(self, report: Report) -> Report:
        report = super().record_step(report)
        assert isinstance(report, RolloutReport)
        metrics = report.metrics
        if self.config.mask_truncated_completions and metrics["completions/clipped_ratio"] == 1:
            metrics = metrics | dict.fromkeys(("kl", "kl_per_sequence", "entropy"), math.nan)  # 0 for want of tokens
        self.beta = next_beta(self.beta, metrics.get("kl_per_sequence", math.nan), self.config)
        alarms, self._alarms = self._alarms + self._watch.after_step(report.step, metrics), []
        for alarm in alarms:
            if alarm.kind not in self._said:
                log.warning("%s", alarm.message)
            self._said.add(alarm.kind)
        return replace(report, warnings=alarms)

    def trainer_state(self, finished_steps: int) -> TrainerState:
        return TrainerState(finished_steps, self.steps, self.epoch(finished_steps))

    def evaluation(
        self, step: int, groups: Sequence[Group], scores: Scores, kl: PerSample | None, judged: Scores | None
    ) -> RolloutReport:
        metrics = _rollout_metrics(groups, scores)
        if kl is not None:
            metrics |= {"kl": float(kl.sum() / records.lengths(groups).sum()), "kl_per_sequence": float(kl.mean())}
        if judged is not None:
            metrics |= {f"judges/{name}": value for name, value in (judged.metrics | _each_reward(judged)).items()}
        figures = {f"eval_{name}": value for name, value in metrics.items()}
        return RolloutReport(step, figures, groups, scores, judged=judged, kl=kl)

    def rollout(self, step: int, parts: Sequence[tuple[Sequence[Group], Scores]], lesson: Lesson) -> RolloutReport:
        shards, scored = zip(*parts, strict=True)
        groups, scores = records.join_shards(shards), join_scores(shards, scored)
        metrics = _rollout_metrics(groups, scores) | lesson.metrics
        metrics["staleness"] = step - 1 - float(np.mean([group.version for group in groups]))
        self._count(
            "completions/unscored", "total_unscored", metrics, "completions got no reward at all, and so no gradient"
        )
        self._count(
            TRUNCATED,
            "total_reward_model_truncated",
            metrics,
            "inputs lost their start to the reward model's length limit",
        )
        if not metrics["staleness"] and self._same_distribution:
            self._watch_sampler(metrics["sampling/sampling_logp_difference/mean"])
        prompt_tokens = sum(len(group.prompt.token_ids) * len(group.completions) for group in groups)
        metrics["num_tokens"] = self.tokens_after(prompt_tokens + metrics["completions/tokens"])
        return RolloutReport(step, metrics, groups, scores, lesson.advantages, self._logged_groups, kl=lesson.kl)

    def _count(self, name: str, total: str, metrics: dict[str, float], meaning: str) -> None:
        count = int(metrics.get(name, 0))
        if count and not self.summary.get(total):
            log.warning("%d %s. The metric `%s` counts them from here on.", count, meaning, name)
        self.summary[total] = self.summary.get(total, 0) + count

    def _watch_sampler(self, mismatch: float) -> None:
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


def _rollout_metrics(groups: Sequence[Group], scores: Scores) -> dict[str, float]:
    """The figures that training and evaluation share, under TRL's names."""
    lengths, ended = records.lengths(groups), records.ended(groups)
    metrics = {"reward": _mean(scores.total), "reward_std": _std(scores.total)}
    metrics |= {f"rewards/{name}": value for name, value in _each_reward(scores).items()}
    return (
        scores.metrics
        | metrics
        | {
            "frac_reward_zero_std": float(np.mean([not _std(group) > 1e-8 for group in scores.total])),
            "completions/unscored": int(np.isnan(scores.total).sum()),
            "completions/mean_length": float(lengths.mean()),
            "completions/min_length": int(lengths.min()),
            "completions/max_length": int(lengths.max()),
            "completions/clipped_ratio": float(1 - ended.mean()),
            "completions/mean_terminated_length": _mean(np.where(ended, lengths, np.nan)),
            "completions/tokens": int(lengths.sum()),
        }
    )


def _each_reward(scores: Scores) -> dict[str, float]:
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
