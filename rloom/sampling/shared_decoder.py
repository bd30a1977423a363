"""Decoding with one copy of a prompt's keys and values for all of its samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rloom.models.attention import SharedAttention
from rloom.models.causal import CausalLM
from rloom.models.packing import Row, joined, pack
from rloom.records import TokenIds
from rloom.training.microbatches import runs_within


class SharedPromptDecoder:
    """Each layer caches one line per group: the prompt, then for each decoding step one column per sample.

    A group's samples attend to that line as the queries of one fused call, and a mask shows each only the prompt
    and its own columns. So a prompt's keys are read once per step, not once per sample.
    """

    def __init__(self, model: CausalLM, samples: int, max_new_tokens: int, budget: int, device: torch.device) -> None:
        assert model.head is not None
        self._backbone, self._head = model.backbone, model.head
        self._samples, self._max_new_tokens, self._budget, self._device = samples, max_new_tokens, budget, device
        self._cache: list[tuple[Tensor, Tensor]] = []  # per layer: keys and values, [groups, heads, columns, width]
        self._layer = 0

    def prefill(self, prompts: Sequence[TokenIds]) -> Tensor:
        lengths = np.array([len(prompt) for prompt in prompts])
        self._filled = int(lengths.max())
        self._columns = self._filled + self._samples * (self._max_new_tokens - 1)
        # Column counts that are multiples of 16 let CUDA's fused kernels take the mask without copying it.
        self._columns += -self._columns % 16
        self._visible = torch.zeros(len(prompts), self._samples, self._columns, dtype=torch.bool, device=self._device)
        self._visible[:, :, : self._filled] = self._tensor(np.arange(self._filled) < lengths[:, None, None])
        self._place(*np.divmod(np.arange(len(prompts) * self._samples), self._samples))
        self._positions = self._tensor(lengths)[self._group]

        last_hidden = []
        for run in runs_within(lengths.tolist(), self._budget):
            inputs = pack([Row(prompts[number], []) for number in run], self._device).inputs
            lines = joined([np.full(lengths[number], number) for number in run], self._device)
            recorder = _Prefill(self, inputs["shared_attention"], lines, inputs["position_ids"][0])
            hidden = self._run(**inputs | {"shared_attention": recorder})
            last_hidden.append(hidden[0, self._tensor(np.cumsum(lengths[run]) - 1)])
        return self._head.logits(torch.cat(last_hidden))[self._group]

    def step(self, tokens: Tensor) -> Tensor:
        self._column = self._filled + self._sample
        self._visible[self._group, self._sample, self._column] = self._visible.new_ones(())
        self._filled += self._samples
        self._mask: Tensor | None = None
        hidden = self._run(input_ids=tokens[:, None], position_ids=self._positions[:, None], shared_attention=self)
        self._positions = self._positions + 1
        return self._head.logits(hidden[:, 0])

    def keep(self, survivors: NDArray[np.int64]) -> None:
        groups, samples = self._host_group[survivors], self._host_sample[survivors]
        self._positions = self._positions[self._tensor(survivors)]
        alive, renumbered = np.unique(groups, return_inverse=True)
        if len(alive) <= 0.75 * len(self._visible):  # not for each finished group, since it copies the cache
            lines, groups = self._tensor(alive), renumbered
            self._visible = self._visible[lines]
            for layer, (keys, values) in enumerate(self._cache):
                self._cache[layer] = keys[lines], values[lines]
        self._place(groups, samples)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        """One new token per sequence: [sequences, heads, 1, width] each."""
        keys, values = self.store(key[:, :, 0], value[:, :, 0], self._group, self._column)
        groups, key_heads = keys.shape[:2]
        # Query heads that share a key head become more queries of that head.
        queries = query.new_zeros(groups, key_heads, self._samples, query.shape[1] // key_heads, query.shape[-1])
        queries[self._group, :, self._sample] = query[:, :, 0].unflatten(1, (key_heads, -1))
        seen = self._filled + -self._filled % 16
        if self._mask is None or self._mask.shape[2] != self._samples * queries.shape[3]:
            hidden = ~self._visible[:, None, :, :seen].repeat_interleave(queries.shape[3], dim=2)
            self._mask = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        output = scaled_dot_product_attention(
            queries.flatten(2, 3), keys[:, :, :seen], values[:, :, :seen], attn_mask=self._mask, scale=scale
        )
        return output.unflatten(2, (self._samples, -1))[self._group, :, self._sample].flatten(1, 2)[:, None]

    def store(self, key: Tensor, value: Tensor, lines: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Write [tokens, heads, width] keys and values into the cache of the layer whose turn it is."""
        if self._layer == len(self._cache):
            # Zeros, because a masked NaN would still reach the output.
            keys, values = (
                x.new_zeros(len(self._visible), x.shape[1], self._columns, x.shape[2]) for x in (key, value)
            )
            self._cache.append((keys, values))
        keys, values = self._cache[self._layer]
        keys[lines, :, columns], values[lines, :, columns] = key, value
        self._layer += 1
        return keys, values

    def _run(self, **inputs: Any) -> Tensor:
        self._layer = 0
        return self._backbone(**inputs, use_cache=False)[0]

    def _place(self, groups: NDArray[np.int64], samples: NDArray[np.int64]) -> None:
        """Note each live sequence's line in the cache and its number within the group."""
        self._host_group, self._host_sample = groups, samples
        self._group, self._sample = self._tensor(groups), self._tensor(samples)

    def _tensor(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self._device)


class _Prefill:
    """Attention over packed prompts that also fills the decoder's cache."""

    def __init__(self, decoder: SharedPromptDecoder, packed: SharedAttention, lines: Tensor, columns: Tensor) -> None:
        self._decoder, self._packed, self._lines, self._columns = decoder, packed, lines, columns

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        self._decoder.store(key[0].transpose(0, 1), value[0].transpose(0, 1), self._lines, self._columns)
        return self._packed.attend(query, key, value, scale, extras)
