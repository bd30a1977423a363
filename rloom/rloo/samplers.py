"""What a dedicated sampler does, in one process and without Ray."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn

from rloom.models.causal import CausalLM
from rloom.models.loading import load_policy
from rloom.models.routing import choose_route
from rloom.records import Group, Prompt
from rloom.rloo.setup import Setup
from rloom.sampling.sampler import Sampler
from rloom.sampling.stream import Stream
from rloom.training.ranks import Ranks


class DedicatedSampler:
    """A whole copy of the policy, built as the policy is, so that the trained parameters are the same in both."""

    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        config = setup.config.model_copy(update={"gradient_checkpointing": False})
        weights = load_policy(setup.policy, config, ranks.device, config.seed, keeps_initial_adapter=False)
        self.trained: dict[str, nn.Parameter] = {name: p for name, p in weights.named_parameters() if p.requires_grad}
        module = CausalLM(weights.requires_grad_(False), config.temperature).to(ranks.device)
        for parameter in self.trained.values():  # as DeepSpeed casts an adapter over a quantised base
            parameter.data = parameter.data.to(getattr(torch, config.dtype)).contiguous()
        self.slow_route = choose_route(module, module, setup.longest_sequence, ranks.device)
        self.version = 0
        self._sampler = Sampler(module, setup.tokenizer(), config, setup.stop_ids, ranks.device)
        self._finishing: Iterator[Group] = iter(())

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
