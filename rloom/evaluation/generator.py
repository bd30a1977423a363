"""What a worker does with a policy that is not trained, in one process and without Ray."""

from collections.abc import Sequence

from rloom.data.tokenization import load_tokenizer
from rloom.engine.engine import Engine
from rloom.engine.ranks import Ranks
from rloom.evaluation.setup import PolicySetup
from rloom.models.causal import CausalLM
from rloom.models.loading import load_causal, loading_causal
from rloom.models.logprobs import LogprobRunner
from rloom.records import Group, PerSample, Prompt, SamplingSeed, shard_prompts
from rloom.rollout.sampler import Sampler


class Generator:
    """One rank of a frozen policy, which samples completions and gives their log-probs."""

    def __init__(self, setup: PolicySetup, ranks: Ranks) -> None:
        config, spec = setup.config, setup.spec
        with loading_causal(spec.model, config, config.policy, ranks):
            # Greedy decoding is the same at any temperature, and its log-probs are those at 1.
            module = CausalLM(load_causal(spec.model, config, ranks.device), config.temperature or 1.0)
        self.engine = Engine(module, config.policy, config.dtype, ranks)
        self.runner = LogprobRunner(module, self.engine, config.token_budget, setup.longest_sequence)
        tokenizer = load_tokenizer(spec.tokenizer_places, config.trust_remote_code)
        self._sampler = Sampler(module, tokenizer, config, setup.stop_ids, ranks.device, setup.tools)

    def sample(self, prompts: Sequence[Prompt], samples: int, seed: SamplingSeed) -> list[Group]:
        """Sample this rank's share of the groups. A prompt's randomness follows from its row, not from its batch."""
        share = shard_prompts([(prompt.row, prompt) for prompt in prompts], self.engine.ranks.size)[
            self.engine.ranks.rank
        ]
        with self.engine.gathered():
            return self._sampler.sample(share, samples, seed)

    def logprobs(self, groups: Sequence[Group]) -> PerSample:
        """Return this rank's share of the completions' log-probs."""
        return self.runner.logprobs(groups).sums(groups)
