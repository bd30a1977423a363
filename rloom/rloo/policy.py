"""What a policy worker and a reference worker do, in one process and without Ray."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

from rloom.models.causal import CausalLM
from rloom.models.hosting import HostedModel
from rloom.models.loading import as_at_step_zero, load_causal, load_policy, loading_causal
from rloom.records import Group, PerSample, Prompt, deal, every_sample, join_shards
from rloom.rloo.learner import Learner
from rloom.rloo.lesson import Lesson
from rloom.rloo.outgoing import Outgoing
from rloom.rloo.setup import Setup
from rloom.sampling.sampler import Sampler
from rloom.sampling.stream import Stream
from rloom.training.engine import Engine, TrainingEngine
from rloom.training.export import export
from rloom.training.idle import turns_of
from rloom.training.ranks import Ranks


class Policy:
    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        config = setup.config
        self._setup, self._ranks = setup, ranks
        with loading_causal(setup.policy, config, config.policy, ranks):
            self._weights = load_policy(setup.policy, config, ranks.device, config.seed, setup.shares_reference)
        module = CausalLM(self._weights, config.temperature, bool(config.gradient_checkpointing))
        self.engine = TrainingEngine(module, config.policy, config.dtype, ranks, config, config.updates_per_step)
        self.model = HostedModel(module, self.engine, config.token_budget, setup.longest_sequence)
        self.sampler = Sampler(module, setup.tokenizer(), config, setup.stop_ids, ranks.device)
        self.learner = Learner(self.model, self.engine, config)
        self.outgoing = Outgoing(self._weights, as_saved=config.rollout.engine == "vllm")

    def sample(self, prompts: Sequence[Prompt], samples: int, stream: Stream) -> list[Group]:
        """The groups of this rank's share of the prompts."""
        [groups] = self.sample_in_parts(prompts, samples, stream, 1)
        return groups

    def sample_in_parts(
        self, prompts: Sequence[Prompt], samples: int, stream: Stream, parts: int
    ) -> Iterator[list[Group]]:
        """The same groups, in the order that they end. The model is good for nothing else until the last part."""
        share = deal(list(enumerate(prompts)), self._ranks.size)[self._ranks.rank]
        with self.engine.gathered():
            groups = self.sampler.finishing(share, samples, stream)
            for part in range(1, parts):
                count = len(share) * part // parts - len(share) * (part - 1) // parts
                yield join_shards([list(islice(groups, count))])
            last = join_shards([list(groups)])
        yield last

    def learn(self, groups: Sequence[Group], scores: PerSample, reference: PerSample | None) -> Lesson:
        """A whole step at once, at the config's `beta`."""
        self.learner.take(groups, scores, reference, scores.size, self._setup.config.beta)
        return self.learner.update()

    def logprobs(self, groups: Sequence[Group], as_reference: bool = False) -> PerSample:
        """This rank's share of the completions' log-probs. A LoRA policy can also give those of its reference."""
        with as_at_step_zero(self._weights) if as_reference else nullcontext():
            return self.model.measure(groups, every_sample(groups)).logprob

    def export(self, folder: Path) -> None:
        export(self._weights, self._setup.policy, folder, self._ranks.rank == 0, self._setup.stop_ids)


class Reference:
    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        config = setup.config
        assert setup.reference is not None
        with loading_causal(setup.reference, config, config.reference, ranks):
            module = CausalLM(load_causal(setup.reference, config, ranks.device), config.temperature)
        self.engine = Engine(module, config.reference, config.dtype, ranks)
        self.model = HostedModel(module, self.engine, config.token_budget, setup.longest_sequence)
        self._turn = turns_of(module, config.reference, ranks.device)

    def logprobs(self, groups: Sequence[Group]) -> PerSample:
        """This rank's share of the completions' log-probs."""
        with self._turn():
            return self.model.measure(groups, every_sample(groups)).logprob
