"""The policy on one rank, without Ray: it samples, and its `Learner` trains it on scored groups."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

from rloom import records
from rloom.algorithms.rl.distill import objective_of
from rloom.algorithms.rl.learner import Learner
from rloom.algorithms.rl.setup import Setup
from rloom.engine.dispatch import Microbatch
from rloom.engine.engine import TrainingEngine
from rloom.engine.ranks import Ranks
from rloom.models.causal import CausalLM
from rloom.models.export import export
from rloom.models.loading import load_policy, loading_causal, with_initial_adapter
from rloom.models.logprobs import LogprobRunner
from rloom.records import Group, Prompt, SamplingSeed, TokenLogprobs
from rloom.rollout.partial import next_part
from rloom.rollout.sampler import Sampler
from rloom.rollout.weight_sync import WeightSender


class Policy:
    """One rank's share of the policy, with its engine, its sampler and its learner."""

    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        config = setup.config
        self._setup, self._ranks = setup, ranks
        with loading_causal(setup.policy, config, config.policy, ranks):
            self._weights = load_policy(setup.policy, config, ranks.device, config.seed, setup.shares_reference)
        self.objective = objective = objective_of(config, setup.loss_sources)
        module = CausalLM(
            self._weights, config.temperature, bool(config.gradient_checkpointing), objective.needs_entropy
        )
        self.engine = TrainingEngine(module, config.policy, config.dtype, ranks, config, config.updates_per_step)
        self.runner = LogprobRunner(module, self.engine, config.token_budget, setup.longest_sequence)
        self.fallback_reason = self.runner.fallback_reason
        self.sampler = Sampler(module, setup.tokenizer(), config, setup.stop_ids, ranks.device, setup.tools)
        self.learner = Learner(self.runner, self.engine, objective)
        self.weight_sender = WeightSender(self._weights, as_saved=config.rollout.engine == "vllm")

    def sample(self, prompts: Sequence[Prompt], samples: int, seed: SamplingSeed, parts: int) -> Iterator[list[Group]]:
        """Sample this rank's share of the prompts, which all ranks are given."""
        share = records.shard_prompts(list(enumerate(prompts)), self._ranks.size)[self._ranks.rank]
        return self.sample_share(share, samples, seed, parts)

    def sample_share(
        self,
        share: Sequence[tuple[int, Prompt]],
        samples: int,
        seed: SamplingSeed,
        parts: int,
        carried: Sequence[Group] = (),
        max_tokens: int | None = None,
    ) -> Iterator[list[Group]]:
        """Yield a group for each (position in the step, prompt) and each `carried` one, in `parts`, as they stop.

        All ranks call it together. The model can be used for nothing else until the last part.
        """
        with self.engine.gathered():
            groups = self.sampler.generate(share, samples, seed, carried, max_tokens)
            for part in range(parts - 1):
                yield records.join_shards([next_part(groups, len(share), part, parts)])
            last = records.join_shards([list(groups)])
        yield last

    def logprobs(self, microbatches: Sequence[Microbatch], as_reference: bool = False) -> TokenLogprobs:
        """Compute this rank's share of the log-probs. A LoRA policy can also give those of its reference."""
        with with_initial_adapter(self._weights) if as_reference else nullcontext():
            return self.runner.run(microbatches)

    def export(self, folder: Path) -> None:
        export(self._weights, self._setup.policy, folder, self._ranks.rank == 0, self._setup.stop_ids)
