"""Scoring with a sequence-classification model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from rloom.config.rloo import RewardRole
from rloom.errors import RunError
from rloom.models.loading import load_pretrained, with_adapter
from rloom.models.packing import padded
from rloom.records import Group
from rloom.rewards.formatting import RewardFormatter, RewardInput, RewardModelSpec
from rloom.rewards.scores import ModelScores
from rloom.training import microbatches
from rloom.training.engine import Engine
from rloom.training.ranks import Ranks
from rloom.training.zero import partitioned_loading

_HEADS = ("score.", "classifier.", "pre_classifier.")


class Scorer:
    def __init__(self, spec: RewardModelSpec, role: RewardRole, budget: int, ranks: Ranks) -> None:
        self._spec, self._budget, self._ranks = spec, budget, ranks
        self._formatter = RewardFormatter(spec)
        with partitioned_loading(role, role.dtype, ranks.device):
            if spec.model.adapter:
                arguments = {"num_labels": spec.outputs, "ignore_mismatched_sizes": True}
                base = load_pretrained(AutoModelForSequenceClassification, spec.model, role.dtype, _HEADS, **arguments)
            else:
                base = load_pretrained(AutoModelForSequenceClassification, spec.model, role.dtype)
        self._config = base.config.get_text_config()
        self._config.use_cache = False
        pad_id = self._config.pad_token_id
        self._pad_id = pad_id if pad_id in range(getattr(self._config, "vocab_size", 1)) else 0
        model = with_adapter(base, spec.model) if spec.model.adapter else base
        self.engine = Engine(model.requires_grad_(False), role, role.dtype, ranks)

    @torch.no_grad()
    def score(self, groups: Sequence[Group]) -> ModelScores:
        """This rank's share of the scores; the other samples hold 0."""
        inputs = [
            self._formatter.encode(group.prompt.content, completion.text, completion.ended)
            for group in groups
            for completion in group.completions
        ]
        footprints = [microbatches.Footprint(len(entry.token_ids)) for entry in inputs]
        scores, truncated = np.zeros(len(inputs)), 0
        for batch in microbatches.plan(footprints, self._budget, self._ranks.size, padded=True)[self._ranks.rank]:
            # A rank that has nothing left still runs a pass, to stay in step with the others.
            outputs = self._forward([inputs[index] for index in batch] or [min(inputs, key=_length)])
            scores[batch] = outputs[: len(batch)].cpu().numpy()
            truncated += sum(inputs[index].truncated for index in batch)
        if np.isinf(scores).any():
            raise RunError("The reward model gave an infinite score. Try `reward.dtype: float32`.")
        return ModelScores(scores.reshape(len(groups), -1), truncated)

    def _forward(self, inputs: list[RewardInput]) -> Tensor:
        lines = [entry.token_ids for entry in inputs]
        left = getattr(self._config, "summary_type", None) == "last"  # XLNet reads the last column, whatever it holds
        input_ids, mask = padded(lines, self._ranks.device, self._choose_pad_id(lines), left)
        arguments = {"input_ids": input_ids, "attention_mask": mask}
        if inputs[0].token_types is not None and getattr(self._config, "type_vocab_size", 0) > 1:
            arguments["token_type_ids"] = padded([e.token_types for e in inputs], self._ranks.device, left=left)[0]
        logits = self.engine(**arguments).logits.float()
        if self._spec.label is None:
            return logits[:, 0]
        independent = self._spec.outputs == 1 or self._config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(dim=-1))[:, self._spec.label]

    def _choose_pad_id(self, lines: list[list[int]]) -> int:
        """Causal classifiers read their score at the last token that is not the pad id.

        That is the last real token only if no text ends in the pad id, which is often also EOS, or is not set.
        """
        endings = {line[-1] for line in lines}
        candidates = (self._pad_id, *range(len(endings) + 1))
        self._config.pad_token_id = next(id_ for id_ in candidates if id_ not in endings)
        return self._config.pad_token_id


def _length(entry: RewardInput) -> int:
    return len(entry.token_ids)
