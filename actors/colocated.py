"""Rollouts that the policy's own ranks sample."""

from collections.abc import Callable, Iterator, Sequence

import ray

from actors.rollout import PromptsOf, Rollout
from cluster.group import WorkerGroup
from rloom.config.rloo import RlooConfig
from rloom.records import Prompt, join_shards
from rloom.sampling.stream import Stream


class ColocatedRollout:
    """The policy samples a whole step and then trains on it, so nothing is ever in flight between two steps.

    It hands the step on in parts as its groups end. The reference and the rewards work on each part while the policy
    samples the later ones, and on the last while it trains on the first.
    """

    def __init__(self, config: RlooConfig, policy: WorkerGroup, count_parts: Callable[[], int]) -> None:
        self._config, self._policy, self._count_parts = config, policy, count_parts

    def parts(self, step: int, prompts_of: PromptsOf) -> Iterator[Rollout]:
        config = self._config
        return self._sample(prompts_of(step), config.num_generations, Stream(config.seed, step), self._count_parts())

    def sample(self, prompts: Sequence[Prompt], samples: int, stream: Stream, version: int) -> Rollout:
        [whole] = self._sample(prompts, samples, stream, 1)
        return whole

    def _sample(self, prompts: Sequence[Prompt], samples: int, stream: Stream, parts: int) -> Iterator[Rollout]:
        # All are asked for at once. An actor takes its calls in order, so no pass comes between two of them.
        shared = ray.put(prompts)
        queued = [self._policy.call("sample", shared, samples, stream, part, parts) for part in range(parts)]
        for part in queued:
            yield Rollout(join_shards(part.get()), part.refs)
