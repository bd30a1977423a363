"""A sequence-classification model as a function from texts to logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rloom.classifiers.packing import PackedTexts
from rloom.models import attention
from rloom.models.last_layer import spare_unread_positions
from rloom.models.loading import checkpoint_layers, without_peft_wrapper
from rloom.models.packing import padded
from rloom.records import RewardInput


class Classifier(nn.Module):
    """The module that DeepSpeed wraps. It starts on padded batches; `routing.choose_route` may find that it packs."""

    def __init__(self, model: nn.Module, checkpointing: bool = False) -> None:
        super().__init__()
        self.model, self.packs = model, False
        self.config = self.pretrained.config.get_text_config()
        self.config.use_cache = False
        self.layers: int = getattr(self.config, "num_hidden_layers", 0)
        self._own_attention = self.pretrained.config._attn_implementation
        if self.head is not None:
            spare_unread_positions(self.pretrained.base_model, self.layers)
        if checkpointing:
            checkpoint_layers(self.pretrained)

    @property
    def pretrained(self) -> PreTrainedModel:
        return without_peft_wrapper(self.model)

    @property
    def head(self) -> Any:
        """The layer that a causal classifier applies to every position. Encoders have none."""
        return getattr(self.pretrained, "score", None)

    def set_packing(self, packs: bool) -> None:
        if packs != self.packs:
            self.pretrained.set_attn_implementation(attention.IMPLEMENTATION if packs else self._own_attention)
        self.packs = packs

    def forward(self, *, batch: PackedTexts | Sequence[RewardInput], device: torch.device) -> Tensor:
        """[texts, outputs], in fp32."""
        if isinstance(batch, PackedTexts):
            hidden = self.pretrained.base_model(**batch.inputs, use_cache=False)[0].flatten(0, 1)
            return self.head(hidden.index_select(0, batch.ends)).float()

        lines, own_pad_id = [text.token_ids for text in batch], self.config.pad_token_id
        pad_id = self._pad_id({int(line[-1]) for line in lines})
        left = getattr(self.config, "summary_type", None) == "last"  # XLNet reads the last column, whatever it holds
        inputs = dict(zip(("input_ids", "attention_mask"), padded(lines, device, pad_id, left), strict=True))
        if batch[0].token_types is not None and getattr(self.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = padded([text.token_types for text in batch], device, left=left)[0]
        self.config.pad_token_id = pad_id
        try:
            return self.pretrained(**inputs).logits.float()
        finally:
            self.config.pad_token_id = own_pad_id

    def _pad_id(self, endings: set[int]) -> int:
        """Causal classifiers read their score at the last token that is not the pad id.

        That is the last real token only if no text ends in the pad id, which is often also EOS, or is not set.
        """
        own = [self.config.pad_token_id] * (self.config.pad_token_id in range(getattr(self.config, "vocab_size", 1)))
        return next(id_ for id_ in (*own, *range(len(endings) + 1)) if id_ not in endings)
