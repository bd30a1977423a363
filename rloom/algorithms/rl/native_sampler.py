"""A dedicated native sampler on one rank, without Ray."""

from collections import deque
from collections.abc import Iterator, Sequence

from rloom.algorithms.rl.setup import Setup
from rloom.engine.engine import trained_parameters
from rloom.engine.ranks import Ranks
from rloom.errors import RunError
from rloom.models.causal import CausalLM, choose_forward_mode
from rloom.models.loading import load_policy
from rloom.records import Group, Prompt, SamplingSeed
from rloom.rollout.dedicated import DedicatedSampler, Receive, WeightManifest
from rloom.rollout.sampler import Sampler


class NativeSampler(DedicatedSampler):
    """A dedicated sampler that uses rloom's native engine.

    It holds a whole copy of the policy, built as the policy is, so that the trained parameters are the same in both.
    """

    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        config = setup.config
        weights = load_policy(setup.policy, config, ranks.device, config.seed, keeps_initial_adapter=False)
        self.trained = trained_parameters(weights)
        module = CausalLM(weights.requires_grad_(False), config.temperature).to(ranks.device)
        self.fallback_reason = choose_forward_mode(module, module, setup.longest_sequence, ranks.device)
        self._sampler = Sampler(module, setup.tokenizer(), config, setup.stop_ids, ranks.device, setup.tools)

    def set_manifest(self, policy: WeightManifest) -> None:
        """Check the trained parameters against the policy's, and adopt its dtypes.

        What DeepSpeed casts depends on its stage.
        """
        sampler_shapes = [(name, tuple(parameter.shape)) for name, parameter in self.trained.items()]
        policy_shapes = [(entry.name, entry.shape) for entry in policy.entries]
        if sampler_shapes != policy_shapes:
            differing = sorted(set(sampler_shapes) ^ set(policy_shapes))[:3] or "their order"
            raise RunError(f"The sampler and the policy differ in their trained parameters: {differing}.")
        for entry, parameter in zip(policy.entries, self.trained.values(), strict=True):
            parameter.data = parameter.data.to(entry.dtype).contiguous()

    def load_weights(self, receive: Receive) -> None:
        deque(receive(self.trained.values()), maxlen=0)

    def generate(
        self,
        share: Sequence[tuple[int, Prompt]],
        samples: int,
        seed: SamplingSeed,
        carried: Sequence[Group] = (),
        max_tokens: int | None = None,
    ) -> Iterator[Group]:
        return self._sampler.generate(share, samples, seed, carried, max_tokens)
