"""What a dedicated sampler does, in one process and without Ray."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from rloom.errors import RunError
from rloom.models.causal import CausalLM
from rloom.models.loading import load_policy
from rloom.models.routing import choose_route
from rloom.records import Group, Prompt
from rloom.rloo.setup import Setup
from rloom.sampling.sampler import Sampler
from rloom.sampling.stream import Stream
from rloom.training.ranks import Ranks
from rloom.training.trained import Manifest, manifest_of, trained_parameters


class DedicatedSampler:
    """A whole copy of the policy, built as the policy is, so that the trained parameters are the same in both."""

    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        config = setup.config.model_copy(update={"gradient_checkpointing": False})
        weights = load_policy(setup.policy, config, ranks.device, config.seed, keeps_initial_adapter=False)
        self.trained = trained_parameters(weights)
        module = CausalLM(weights.requires_grad_(False), config.temperature).to(ranks.device)
        self.slow_route = choose_route(module, module, setup.longest_sequence, ranks.device)
        self.version = 0
        self._sampler = Sampler(module, setup.tokenizer(), config, setup.stop_ids, ranks.device)
        self._finishing: Iterator[Group] = iter(())

    def follow(self, policy: Manifest) -> None:
        """Take the policy's dtypes: what DeepSpeed casts depends on its stage."""
        ours, theirs = ([entry[:2] for entry in manifest] for manifest in (manifest_of(self.trained), policy))
        if ours != theirs:
            odd = sorted(set(ours) ^ set(theirs))[:3] or "their order"
            raise RunError(f"The sampler and the policy differ in their trained parameters: {odd}.")
        for name, _, dtype in policy:
            self.trained[name].data = self.trained[name].data.to(getattr(torch, dtype)).contiguous()

    def start(self, share: Sequence[tuple[int, Prompt]], samples: int, stream: Stream) -> None:
        """This rank's prompts, each with its position in the step. Decoding goes on only within `take`."""
        self._finishing = self._sampler.finishing(share, samples, stream)

    def take(self, count: int) -> list[Group]:
        """The next groups to finish. Which they are follows from their lengths, and not from any clock."""
        groups = [replace(group, version=self.version) for group in itertools.islice(self._finishing, count)]
        assert len(groups) == count
        return groups

    def finish(self) -> None:
        """Frees the keys and values of the last batch."""
        self._finishing = iter(())
