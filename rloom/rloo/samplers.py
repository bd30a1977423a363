"""A dedicated sampler with rloom's own engine, in one process and without Ray."""

from collections import deque
from collections.abc import Iterator, Sequence

from rloom.errors import RunError
from rloom.models.causal import CausalLM
from rloom.models.loading import load_policy
from rloom.models.routing import choose_route
from rloom.records import Group, Prompt
from rloom.rloo.setup import Setup
from rloom.sampling.dedicated import DedicatedSampler, Manifest, Receive
from rloom.sampling.sampler import Sampler
from rloom.sampling.stream import Stream
from rloom.training.optimizer import trained_parameters
from rloom.training.ranks import Ranks


class NativeSampler(DedicatedSampler):
    """A whole copy of the policy, built as the policy is, so that the trained parameters are the same in both."""

    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        config = setup.config
        weights = load_policy(setup.policy, config, ranks.device, config.seed, keeps_initial_adapter=False)
        self.trained = trained_parameters(weights)
        module = CausalLM(weights.requires_grad_(False), config.temperature).to(ranks.device)
        self.slow_route = choose_route(module, module, setup.longest_sequence, ranks.device)
        self._sampler = Sampler(module, setup.tokenizer(), config, setup.stop_ids, ranks.device)

    def follow(self, policy: Manifest) -> None:
        """Take the policy's dtypes: what DeepSpeed casts depends on its stage."""
        ours = [(name, tuple(parameter.shape)) for name, parameter in self.trained.items()]
        theirs = [(entry.name, entry.shape) for entry in policy.entries]
        if ours != theirs:
            odd = sorted(set(ours) ^ set(theirs))[:3] or "their order"
            raise RunError(f"The sampler and the policy differ in their trained parameters: {odd}.")
        for entry, parameter in zip(policy.entries, self.trained.values(), strict=True):
            parameter.data = parameter.data.to(entry.dtype).contiguous()

    def load_weights(self, receive: Receive) -> None:
        deque(receive(self.trained.values()), maxlen=0)

    def finishing(self, share: Sequence[tuple[int, Prompt]], samples: int, stream: Stream) -> Iterator[Group]:
        return self._sampler.finishing(share, samples, stream)
