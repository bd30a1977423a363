"""The frozen model that a policy is compared with, on one rank and without Ray: the reference, or a teacher."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from rloom.config.roles import ComparingConfig, has_reference_workers
from rloom.config.schema import Role, WeightSettings
from rloom.data.tokenization import load_tokenizer
from rloom.engine.dispatch import Microbatch
from rloom.engine.engine import Engine
from rloom.engine.offload import idle_offloading
from rloom.engine.ranks import Ranks
from rloom.errors import UserError
from rloom.models.causal import CausalLM
from rloom.models.head_columns import TopKColumns
from rloom.models.loading import load_causal, loading_causal
from rloom.models.logprobs import LogprobRunner
from rloom.models.spec import ModelSpec, find_causal, vocabulary_size
from rloom.records import LEAST_LOGPROB, TokenLogprobs


@dataclass(frozen=True)
class ReferenceSetup:
    """What the workers of a reference or of a teacher are built from."""

    model: ModelSpec
    weights: WeightSettings
    role: Role
    token_budget: int
    longest_sequence: int
    temperature: float = 1.0
    top_k: TopKColumns | None = None


class Reference:
    """One rank of the frozen model."""

    def __init__(self, setup: ReferenceSetup, ranks: Ranks) -> None:
        with loading_causal(setup.model, setup.weights, setup.role, ranks):
            module = CausalLM(load_causal(setup.model, setup.weights, ranks.device), setup.temperature)
        self.engine = Engine(module, setup.role, setup.weights.dtype, ranks)
        self.runner = LogprobRunner(module, self.engine, setup.token_budget, setup.longest_sequence)
        self._turn = idle_offloading(module, setup.role, ranks.device)
        self._top_k, self._last_id = setup.top_k, module.pretrained.config.get_text_config().vocab_size - 1

    def logprobs(self, microbatches: Sequence[Microbatch]) -> TokenLogprobs:
        """Compute this rank's share of the completions' log-probs.

        A student with more padded embedding rows than its teacher may draw one. The teacher all but rules it out.
        """
        known = [
            [replace(part, completions=[ids.clip(max=self._last_id) for ids in part.completions]) for part in parts]
            for parts in microbatches
        ]
        with self._turn():
            logprobs = self.runner.run(known, self._top_k)
        for part in (part for parts in microbatches for part in parts):
            for number, (sample, ids) in enumerate(zip(part.samples, part.completions, strict=True)):
                sampled = ids[part.masks[number]] if part.masks else ids
                logprobs[part.position, sample][np.flatnonzero(sampled > self._last_id)] = LEAST_LOGPROB
        return logprobs


def find_reference(config: ComparingConfig, policy: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> ModelSpec | None:
    """Find the reference that needs workers of its own. None if there is none, or if a LoRA policy stands in."""
    return (
        find_named_reference(config, policy, tokenizer)
        if has_reference_workers(config, policy.adapter_alters_base)
        else None
    )


def find_named_reference(config: ComparingConfig, policy: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> ModelSpec:
    """Find the model that `reference.model_name_or_path` names, or else return the policy."""
    if (name := config.reference.model_name_or_path) is None:
        return policy
    reference = find_causal(name, "reference.model_name_or_path", None, config.trust_remote_code)
    places = reference.tokenizer_places + policy.tokenizer_places
    same_tokens = load_tokenizer(places, config.trust_remote_code).get_vocab() == tokenizer.get_vocab()
    if not same_tokens or vocabulary_size(reference) < vocabulary_size(policy):
        raise UserError(f"The reference {reference.name} lacks the policy's vocabulary, so no KL can be computed.")
    return reference
