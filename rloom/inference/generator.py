"""What a worker does with a policy that is not trained, in one process and without Ray."""

from collections.abc import Sequence

from rloom.inference.setup import PolicySetup
from rloom.models.causal import CausalLM
from rloom.models.hosting import HostedModel
from rloom.models.loading import load_causal, loading_causal
from rloom.records import Group, PerSample, Prompt, deal, every_sample
from rloom.sampling.sampler import Sampler
from rloom.sampling.stream import Stream
from rloom.text.tokenizers import load_tokenizer
from rloom.training.engine import Engine
from rloom.training.ranks import Ranks


class Generator:
    def __init__(self, setup: PolicySetup, ranks: Ranks) -> None:
        config, spec = setup.config, setup.spec
        with loading_causal(spec.model, config, config.policy, ranks):
            # Greedy decoding is the same at any temperature, and its log-probs are those at 1.
            module = CausalLM(load_causal(spec.model, config, ranks.device), config.temperature or 1.0)
        self.engine = Engine(module, config.policy, config.dtype, ranks)
        self.model = HostedModel(module, self.engine, config.token_budget, setup.longest_sequence)
        tokenizer = load_tokenizer(spec.tokenizer_places, config.trust_remote_code)
        self._sampler = Sampler(module, tokenizer, config, setup.stop_ids, ranks.device)

    def sample(self, prompts: Sequence[Prompt], samples: int, stream: Stream) -> list[Group]:
        """The groups of this rank's share. A prompt's randomness follows from its row, and so from no batch."""
        share = deal([(prompt.row, prompt) for prompt in prompts], self.engine.ranks.size)[self.engine.ranks.rank]
        with self.engine.gathered():
            return self._sampler.sample(share, samples, stream)

    def logprobs(self, groups: Sequence[Group]) -> PerSample:
        """This rank's share of the completions' log-probs."""
        return self.model.measure(groups, every_sample(groups)).logprob
