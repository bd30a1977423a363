"""Where a completion's randomness comes from: seed, step, prompt position and sample, never a rank or a batch."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    TRAINING = 0
    EVALUATION = 1
    REJECTION_SAMPLING = 2


@dataclass(frozen=True)
class Stream:
    """Names the randomness of one rollout."""

    seed: int
    step: int
    purpose: Purpose = Purpose.TRAINING

    def generator(self, position: int, sample: int) -> np.random.Generator:
        key = (int(self.purpose), self.step, position, sample)
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))
