"""Scoring completions with a reward model."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
from torch import Tensor

from rloom.config.scoring import RewardRole
from rloom.data.conversations import episode_text, with_replies_as_text
from rloom.engine.engine import Engine
from rloom.engine.offload import idle_offloading
from rloom.engine.ranks import Ranks
from rloom.errors import RunError, UserError
from rloom.models.classifier import Classifier, ClassifierRunner
from rloom.models.loading import load_frozen_classifier
from rloom.records import Completion, Group, Prompt, by_group
from rloom.rewards.formatting import Rendered
from rloom.rewards.functions import ModelScores
from rloom.rewards.spec import RewardModelSpec


class Scorer:
    """One rank of a frozen reward model, which scores completions."""

    def __init__(self, spec: RewardModelSpec, role: RewardRole, budget: int, ranks: Ranks) -> None:
        self._spec, self._formatter = spec, spec.formatter()
        model = load_frozen_classifier(spec.model, spec.outputs, spec.quantization, role, role.dtype, ranks.device)
        module = Classifier(model, skipped_id=spec.format.skipped_token_id)
        self._independent = spec.outputs == 1 or module.config.problem_type == "multi_label_classification"
        self.engine = Engine(module, role, role.dtype, ranks)
        self.model = ClassifierRunner(module, self.engine, budget, spec.format.max_length, self._read_out)
        self._turn = idle_offloading(module, role, ranks.device)

    def score(self, groups: Sequence[Group]) -> ModelScores:
        """Score this rank's share of a step, which may be empty. All ranks must call this together."""
        texts = [self._render(group.prompt, completion) for group in groups for completion in group.completions]
        inputs = self._formatter.tokenize(texts, [c.ended for group in groups for c in group.completions])
        # A blank prompt with an empty response leaves some models nothing to read. It stays unscored.
        readable, remaining = np.array([len(entry.token_ids) > 0 for entry in inputs]), iter(inputs)
        rows = [[entry for entry in islice(remaining, len(g.completions)) if len(entry.token_ids)] for g in groups]
        scores = np.full(len(inputs), np.nan)
        if readable.any() or self.engine.stage == 3:
            # A sharded rank with nothing to read must still keep in step with the others.
            rows = [row for row in rows if row] or [[self._formatter.encode("A prompt.", "A completion.", True)]]
            with self._turn():
                scores[readable] = self.model.scores(rows, is_share=True)[: readable.sum()]
        if np.isinf(scores).any():
            raise RunError(f"The reward model gave an infinite score. Try `{self._spec.role}.dtype: float32`.")
        values = by_group(groups, scores) if groups else np.empty((0, 0))
        return ModelScores(values, sum(entry.truncated for entry in inputs))

    def _render(self, prompt: Prompt, completion: Completion) -> Rendered:
        """An episode is given as one text unless the model has a chat template that takes what the policy wrote."""
        render, content, response = self._formatter.render, completion.prompt_content(prompt), completion.content
        if completion.episode is None or isinstance(response, str):
            return render(content, response, prompt.variables)
        response = with_replies_as_text(response, self._formatter.tokenizer.get_added_vocab())
        if self._spec.format.style == "chat":
            with suppress(UserError):
                return render(content, response, prompt.variables)
        return render(content, episode_text(response), prompt.variables)

    def _read_out(self, logits: Tensor) -> Tensor:
        """Turn logits into scores: the probability of `reward_label`, or else the one output, perhaps standardised."""
        if self._spec.label is not None:
            return (logits.sigmoid() if self._independent else logits.softmax(dim=-1))[:, self._spec.label]
        spread = self._spec.standardized_by
        return logits[:, 0] if spread is None else (logits[:, 0] - spread.mean) / spread.std
