"""Decoding on a model's own attention and cache, for architectures that cannot be packed."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import Cache

from rloom.models.arrays import to_device
from rloom.models.causal import CausalLM
from rloom.models.packing import padded
from rloom.records import TokenIds

# The argument's name differs between architectures and between releases of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class PaddedDecoder:
    """Prefills each prompt once, left-padded, and then copies its cache for each sample. It takes no latecomers."""

    def __init__(self, model: CausalLM, lines: int, samples: int, device: torch.device) -> None:
        self._model, self._temperature = model.pretrained, model.temperature
        self._samples, self._device = samples, device
        self._lines = self.room = lines
        self._arguments = inspect.signature(self._model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), None)
        self._cache: Cache | None = None

    def admit(self, prompts: Sequence[TokenIds]) -> Tensor:
        self._ids, self._mask = padded(prompts, self._device, left=True)
        logits = self._run()
        copies = np.repeat(np.arange(len(prompts)), self._samples)
        self.keep(copies, more_to_come=False)
        return logits[to_device(copies, self._device)]

    def step(self, tokens: Tensor) -> Tensor:
        self._ids = torch.cat([self._ids, tokens[:, None]], dim=1)
        self._mask = torch.cat([self._mask, torch.ones_like(tokens)[:, None]], dim=1)
        return self._run()

    def keep(self, survivors: NDArray[np.int64], more_to_come: bool) -> None:
        self.room = 0
        if not len(survivors):
            self.room, self._cache = self._lines, None
        lines = to_device(survivors, self._device)
        self._ids, self._mask = self._ids[lines], self._mask[lines]
        if self._cache is not None:
            self._cache.reorder_cache(lines)

    def _run(self) -> Tensor:
        """A model that returns no standard cache reads the whole text again for each token."""
        new = slice(None) if self._cache is None else slice(-1, None)
        optional: dict[str, Any] = {
            "position_ids": (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, new],
            "logits_to_keep": 1,
            str(self._cache_name): self._cache,
        }
        accepted = {name: value for name, value in optional.items() if name in self._arguments}
        # Each architecture knows what it needs at each step. Mamba, for one, misreads a mask after the first.
        inputs = self._model.prepare_inputs_for_generation(
            self._ids[:, new],
            attention_mask=self._mask,
            use_cache=True,
            is_first_iteration=self._cache is None,
            **accepted,
        )
        output = self._model(**inputs)
        self._cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        return output.logits[:, -1].float() / self._temperature
