"""What the policy reports after a step."""

from dataclasses import dataclass

from rloom.records import PerSample


@dataclass(frozen=True)
class Lesson:
    advantages: PerSample  # as trained on: normalised if asked for, and 0 where there is no baseline
    metrics: dict[str, float]
