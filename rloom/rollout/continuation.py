"""The attention of a pass in which sequences of the paged cache read several tokens each, such as a tool's result."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rloom.engine.ranks import to_device
from rloom.models import attention_kernels
from rloom.models.attention import AttentionOptions
from rloom.models.tiles import TiledKernel, Tiling
from rloom.rollout.kv_cache import Integers, PagedCache, Sequences


class ContinuedAttention:
    """The `shared_attention` of such a pass. Each layer writes its new keys and values, and gathers the cached ones.

    To a packed pass's kernels, the cached tokens are a prompt whose outputs nobody reads, and the new ones its branch.
    """

    def __init__(
        self, caches: Sequence[PagedCache], sequences: Sequences, lengths: Integers, device: torch.device
    ) -> None:
        """`caches` has each layer's. They must hold the pages for the `lengths` new tokens of the sequences."""
        self._layers, self._sequences, self._lengths, self._device = enumerate(caches), sequences, lengths, device
        self._layouts: dict[PagedCache, _Layout] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        (layer, paged), options = next(self._layers), AttentionOptions.of(extras)
        if paged not in self._layouts:
            self._layouts[paged] = _Layout(paged, self._sequences, self._lengths, options.window, self._device)
        layout, new = self._layouts[paged], [x[0].transpose(0, 1) for x in (query, key, value)]
        paged.completions.write(layer, *layout.written, *new[1:])
        query, key, value = (x.new_zeros(layout.size, *x.shape[1:]).index_copy_(0, layout.new, x) for x in new)
        for pool, (tokens, pages, columns) in layout.cached:
            key[tokens], value[tokens] = pool.read(layer, pages, columns)
        dense = attention_kernels.fastest_kernel(query, key, value, options.softcap)
        kernel = TiledKernel(layout.tiling, dense, query.shape[-1] ** -0.5 if scale is None else scale, options.softcap)
        return attention_kernels.attend(kernel, query, key, value, options.sinks).index_select(0, layout.new)[None]


class _Layout:
    """The row that the layers of one cache attend over: each sequence's visible cached tokens, and its new ones."""

    def __init__(
        self, paged: PagedCache, sequences: Sequences, lengths: Integers, window: int | None, device: torch.device
    ) -> None:
        earliest = paged.earliest(sequences.positions)
        cached = sequences.positions - earliest
        sizes = cached + lengths
        self.size = int(sizes.sum())
        self.tiling = Tiling([(n, [m]) for n, m in zip(cached, lengths, strict=True)], device, window, True, False)

        tokens, owners = np.arange(self.size), sequences.select(np.repeat(np.arange(len(sizes)), sizes))
        positions = tokens + np.repeat(earliest - (sizes.cumsum() - sizes), sizes)
        offsets, is_new = positions - owners.prompt_lengths, positions >= owners.positions
        in_prompt, generated = np.stack([tokens, owners.prompts, positions]), np.stack([tokens, owners.ids, offsets])
        addresses = [
            paged.prompts.addresses(*in_prompt[:, offsets < 0]),
            paged.completions.addresses(*generated[:, (offsets >= 0) & ~is_new]),
            paged.completions.addresses(*generated[:, is_new]),
        ]
        assert sum(each.shape[1] for each in addresses) == self.size, "a page is not held"
        of_prompts, of_completions, (self.new, *self.written) = (to_device(each, device) for each in addresses)
        self.cached = (paged.prompts, of_prompts), (paged.completions, of_completions)
