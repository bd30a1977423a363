"""The coordinator's book-keeping: it times the steps, gathers their figures and tells the callbacks."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rloom.config.rloo import RlooConfig
from rloom.records import Group, PerSample, lengths
from rloom.rewards.functions import TrainerState
from rloom.rewards.scores import Scores
from rloom.rloo.lesson import Lesson
from rloom.runs.reports import Callback, Report, rollout_metrics

log = logging.getLogger(__name__)

# Mean gaps per token between sampler and trainer that rounding no longer explains.
_EXACT_MISMATCH, _ROUNDED_MISMATCH = 0.01, 0.25


class Journal:
    def __init__(self, config: RlooConfig, prompts: int, evaluates: bool, callbacks: Sequence[Callback]) -> None:
        assert config.max_steps is not None
        self._config, self._prompts, self._callbacks = config, prompts, callbacks
        self.steps, self._evaluates = config.max_steps, evaluates
        self._step_ended = time.perf_counter()
        self._since_last_step: dict[str, float] = {}
        self._totals: Counter[str] = Counter()
        self.summary: dict[str, Any] = {"train_time": 0.0}

    def state(self, finished_steps: int) -> TrainerState:
        return TrainerState(finished_steps, self.steps, self._epoch(finished_steps))

    def evaluation_due(self, step: int) -> bool:
        every = self._config.eval_steps
        if not self._evaluates or step in (0, self.steps):
            return self._evaluates
        if isinstance(every, str):
            return int(self._epoch(step)) > int(self._epoch(step - 1))
        return step % math.ceil(every * self.steps if every < 1 else every) == 0 if every else False

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._since_last_step[f"time/{phase}"] = time.perf_counter() - start

    def record_evaluation(self, step: int, groups: Sequence[Group], scores: Scores, kl: PerSample | None) -> None:
        metrics = rollout_metrics(groups, scores)
        if kl is not None:
            metrics |= {"kl": float(kl.sum() / lengths(groups).sum()), "kl_per_sequence": float(kl.mean())}
        metrics = {f"eval_{name}": value for name, value in metrics.items()}
        for callback in self._callbacks:
            callback.on_evaluation(Report(step, metrics, groups, scores))
        if step == 0:
            self.summary |= {f"initial_{name}": value for name, value in metrics.items()}
            self._step_ended = time.perf_counter()
        else:
            self._since_last_step |= metrics

    def record_step(self, step: int, groups: Sequence[Group], scores: Scores, lesson: Lesson) -> None:
        now = time.perf_counter()
        step_time, self._step_ended = now - self._step_ended, now
        metrics = rollout_metrics(groups, scores) | lesson.metrics | self._since_last_step
        self._since_last_step = {}
        self._count("completions/unscored", metrics, "completions got no reward at all, and so no gradient")
        self._count("reward_model/truncated", metrics, "inputs lost their start to the reward model's length limit")
        self._watch_sampler(metrics["sampling/sampling_logp_difference/mean"])
        self._totals["tokens"] += int(metrics["completions/tokens"])
        self._totals["tokens"] += sum(len(group.prompt.token_ids) * len(group.completions) for group in groups)
        metrics = {
            "step_time": step_time,
            "epoch": self._epoch(step),
            **metrics,
            "num_tokens": self._totals["tokens"],
            "tokens_per_second": metrics["completions/tokens"] / step_time,
        }
        self.summary |= {name: value for name, value in metrics.items() if not name.startswith("time/")} | {
            "steps": step,
            "train_time": self.summary["train_time"] + step_time,
            "total_unscored": self._totals["completions/unscored"],
            "total_reward_model_truncated": self._totals["reward_model/truncated"],
        }
        for callback in self._callbacks:
            callback.on_step(Report(step, metrics, groups, scores, lesson.advantages))

    def _epoch(self, step: int) -> float:
        return step * self._config.prompts_per_step / self._prompts

    def _count(self, name: str, metrics: dict[str, float], meaning: str) -> None:
        count = int(metrics.get(name, 0))
        if count and not self._totals[name]:
            log.warning("%d %s. The metric `%s` counts them from here on.", count, meaning, name)
        self._totals[name] += count

    def _watch_sampler(self, mismatch: float) -> None:
        exact = self._config.dtype == "float32" and not self._config.load_in_8bit
        if mismatch > (_EXACT_MISMATCH if exact else _ROUNDED_MISMATCH):
            if not self._totals["mismatched steps"]:
                log.warning(
                    "Sampler and trainer differ by %.2g per token in log-prob, so the samples do not follow the policy "
                    "and the gradient is biased. %s",
                    mismatch,
                    "This architecture's cache may be at fault." if exact else "Try `dtype: float32`, without int8.",
                )
            self._totals["mismatched steps"] += 1
