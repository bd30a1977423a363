"""What the policy reports after a step."""

from dataclasses import dataclass

from rloom.records import PerSample


@dataclass(frozen=True)
class Lesson:
    advantages: PerSample  # as trained on: normalised if asked for, and 0 where there is no baseline
    metrics: dict[str, float]
    kl: PerSample | None = None  # log pi_old - log pi_ref, as penalised; None without a reference
