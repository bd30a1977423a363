"""The watch on an RLOO run: it remembers what the symptoms need, and names each once."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rloom.config.rloo import RlooConfig
from rloom.records import PerSample
from rloom.rloo.symptoms import FIRST_STEPS, LAST_STEPS, SYMPTOMS, History, Verdict, reward_gamed

_WATCHED = (
    *("reward", "kl", "kl_per_sequence", "entropy"),
    *("completions/mean_length", "completions/clipped_ratio", "frac_reward_zero_std"),
)


@dataclass(frozen=True)
class Alarm:
    step: int
    kind: str
    message: str


class Watch:
    """Its memory does not grow with the run."""

    def __init__(
        self, config: RlooConfig, conversational: bool = False, state: Mapping[str, Any] | None = None
    ) -> None:
        self._config, self._conversational, state = config, conversational, state or {}
        self._steps: int = state.get("steps", 0)
        self._first, self._last = (
            {name: _numbers(state.get(part, {}).get(name, ())) for name in _WATCHED} for part in ("first", "last")
        )
        self._raised: list[str] = list(state.get("raised", ()))
        self._looks: int = state.get("looks", 0)
        self._peaks = {
            judge: Verdict(peak["step"], _numbers(peak["judged"]), _numbers(peak["rewarded"]))
            for judge, peak in state.get("peaks", {}).items()
        }

    def state(self) -> dict[str, Any]:
        peaks = {judge: asdict(peak) for judge, peak in self._peaks.items()}
        figures = {"steps": self._steps, "first": self._first, "last": self._last}
        return figures | {"raised": self._raised, "looks": self._looks, "peaks": peaks}

    def forget_alarms(self) -> None:
        self._raised = []

    def forget_evaluations(self) -> None:
        self._looks, self._peaks = 0, {}

    def after_step(self, step: int, metrics: Mapping[str, float]) -> list[Alarm]:
        self._steps += 1
        for name in _WATCHED:
            value = float(metrics.get(name, math.nan))
            self._first[name] += [value] * (self._steps <= FIRST_STEPS)
            self._last[name] = [*self._last[name][1 - LAST_STEPS :], value]
        beta = metrics.get("beta", self._config.beta)
        history = History(self._config, self._conversational, self._steps, self._first, self._last, beta)
        return [alarm for symptom in SYMPTOMS for alarm in self._once(step, symptom.__name__, symptom(history))]

    def after_evaluation(self, step: int, scores: PerSample, judges: Mapping[str, PerSample]) -> list[Alarm]:
        alarms: list[Alarm] = []
        for judge, values in judges.items():
            if np.isnan(values).all():
                continue
            peak, now = self._peaks.get(judge), Verdict(step, values.ravel().tolist(), scores.ravel().tolist())
            if peak is None or np.nanmean(now.judged) > np.nanmean(peak.judged):
                self._peaks[judge] = now
            else:
                finding = reward_gamed(judge, peak, now, self._looks, self._config)
                alarms += self._once(step, reward_gamed.__name__, finding)
        self._looks += 1
        return alarms

    def _once(self, step: int, kind: str, message: str | None) -> Iterator[Alarm]:
        if message is not None and kind not in self._raised:
            self._raised.append(kind)
            yield Alarm(step, kind, message)


def _numbers(stored: Any) -> list[float]:
    """JSON has null for NaN."""
    return [math.nan if value is None else value for value in stored]
