"""The two decoders: one keeps a single KV cache of a prompt for all its samples, and one suits any architecture."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import Cache

from rloom.engine.microbatches import runs_within, target_tokens
from rloom.engine.ranks import to_device
from rloom.models.attention import PackedAttention
from rloom.models.causal import CausalLM
from rloom.models.packing import Row, joined, pack, padded
from rloom.records import TokenIds
from rloom.rollout.graphs import CudaGraphRunner
from rloom.rollout.linear_layers import DecodingLinears

_ALIGNMENT = 16  # with such column counts, CUDA's fused kernels take the mask without copying it
_STATIC_COLUMNS = 512  # static shapes grow by so many, or by up to a quarter
_STATIC_PROMPT = 256  # a static cache has room for a multiple of this, so that it suits the next rollout too
_LINE, _SAMPLE, _POSITION, _COLUMN = range(4)

# The argument's name differs between architectures and between releases of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class SharedPromptDecoder:
    """A decoder that keeps one copy of a prompt's keys and values for all of its samples.

    Each layer caches one line per group: the prompt, then for each decoding step one column per sample.

    A group's samples attend to that line as the queries of one fused call, and a mask shows each only the prompt and
    its own columns. So a prompt's keys are read once per step, not once per sample. The cache is made once, and a
    finished group's line goes to the next prompt.

    With `static` shapes a step reads and writes only tensors that stay in place, so it can be compiled or graphed. The
    batch is then filled up to a power of two with copies of its first sequence, which write what that one writes.
    """

    def __init__(
        self,
        model: CausalLM,
        lines: int,
        samples: int,
        longest_prompt: int,
        max_new_tokens: int,
        budget: int,
        device: torch.device,
        static: bool = False,
        graphs: CudaGraphRunner | None = None,
    ) -> None:
        self._model, self._backbone, self._samples, self._device = model, model.backbone, samples, device
        self._static, self._graphs, self._max_new_tokens = static, graphs, max_new_tokens
        self._visible = torch.zeros(lines, samples, self._columns_for(longest_prompt), dtype=torch.bool, device=device)
        self._cache: list[tuple[Tensor, Tensor]] = []  # per layer: keys and values, [lines, heads, columns, width]
        self._inputs = torch.zeros(5, lines * samples, dtype=torch.int64, device=device)  # `_places`, and the tokens
        self._layer = self._seen = self._width = 0
        self._mask: Tensor | None = None
        self.start(lines, longest_prompt, budget)

    def holds(self, lines: int, samples: int, longest_prompt: int) -> bool:
        """Whether its cache has room for such a rollout."""
        most_lines, cached_samples, columns = self._visible.shape
        return samples == cached_samples and lines <= most_lines and self._columns_for(longest_prompt) <= columns

    def start(self, lines: int, longest_prompt: int, budget: int) -> None:
        """Begin a rollout. Its shapes follow from its own sizes, so that earlier ones cannot change its rounding."""
        self._lines, self._columns = lines, self._columns_for(longest_prompt)
        self._budget = target_tokens(budget, self._device.type)
        self._linears = DecodingLinears(self._model.pretrained, lines * self._samples)
        # For each live sequence: its line, its number in the group, and its next token's position and column.
        self._places = np.empty((4, 0), dtype=np.int64)

    @property
    def cache_bytes(self) -> int:
        return sum(part.nbytes for layer in self._cache for part in layer)

    @property
    def room(self) -> int:
        """How many prompts it would admit now: several at a time, since each prefill holds up all other sequences."""
        free = len(self._free_lines())
        return free if 8 * free >= self._lines else 0

    def admit(self, prompts: Sequence[TokenIds]) -> Tensor:
        lengths, lines = np.array([len(prompt) for prompt in prompts]), self._free_lines()[: len(prompts)]
        shown = to_device(np.arange(self._visible.shape[2]) < lengths[:, None, None], self._device)
        self._visible[to_device(lines, self._device)] = shown
        group, sample = np.divmod(np.arange(len(prompts) * self._samples), self._samples)
        self._places = np.hstack([self._places, [lines[group], sample, lengths[group], lengths[group] + sample]])

        last_hidden = []
        for run in runs_within(lengths.tolist(), self._budget):
            inputs = pack([Row(prompts[number], []) for number in run], self._device, self._model.last_layer).inputs
            owners = joined([np.full(lengths[number], lines[number]) for number in run], self._device)
            recorder = _Prefill(self, inputs["shared_attention"], owners, inputs["position_ids"][0])
            hidden = self._run(**inputs | {"shared_attention": recorder})
            last_hidden.append(hidden[0, to_device(np.cumsum(lengths[run]) - 1, self._device)])
        with self._linears.in_use():
            return self._model.logits(torch.cat(last_hidden))[to_device(group, self._device)]

    def step(self, tokens: Tensor) -> Tensor:
        live = len(tokens)
        self._width = min(_power_of_two(live), self._lines * self._samples) if self._static else live
        self._inputs[:4, :live], self._inputs[4, :live] = to_device(self._places, self._device), tokens
        self._inputs[:, live : self._width] = self._inputs[:, :1].clone()
        needed = int(self._places[_COLUMN].max()) + 1
        stride = max(_STATIC_COLUMNS, 1 << needed.bit_length() >> 3) if self._static else _ALIGNMENT
        self._seen = min(_rounded_up(needed, stride), self._columns)
        self._places[_POSITION] += 1
        self._places[_COLUMN] += self._samples
        # The logits are left out of a graph, which would hold on to a tensor of their size.
        with self._linears.in_use():
            shapes = self._width, self._seen, self._lines
            hidden = self._decode() if self._graphs is None else self._graphs.run(self._decode, shapes)
            return self._model.logits(hidden[:live])

    def keep(self, survivors: NDArray[np.int64], more_to_come: bool) -> None:
        self._places = self._places[:, survivors]
        alive = np.unique(self._places[_LINE])
        lines = _power_of_two(len(alive)) if self._static else len(alive)
        # The cache is not compacted for each finished group, since that copies lines and changes the shapes.
        if not more_to_come and len(alive) and lines <= 0.75 * self._lines:
            self._keep_first(lines, alive)

    def _keep_first(self, lines: int, alive: NDArray[np.int64]) -> None:
        """Move the live groups into the first `lines` of the cache, which itself stays where it is."""
        outside = alive[alive >= lines]
        free = self._free_lines()[: len(outside)]
        renumbered = np.arange(self._lines)
        renumbered[outside] = free
        self._lines, self._places[_LINE] = lines, renumbered[self._places[_LINE]]
        sources, targets = to_device(outside, self._device), to_device(free, self._device)
        for part in (self._visible, *(part for layer in self._cache for part in layer)):
            part[targets] = part[sources]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        """Attend for one new token per sequence. The inputs are [sequences, heads, 1, width] each."""
        line, sample, _, column, _ = self._inputs[:, : self._width]
        keys, values = self.store(key[:, :, 0], value[:, :, 0], line, column)
        lines, key_heads, seen = self._lines, keys.shape[1], self._seen
        # Query heads that share a key head become more queries of that head.
        queries = query.new_zeros(lines, key_heads, self._samples, query.shape[1] // key_heads, query.shape[-1])
        queries[line, :, sample] = query[:, :, 0].unflatten(1, (key_heads, -1))
        if self._mask is None or self._mask.shape[2] != self._samples * queries.shape[3]:
            masked = ~self._visible[:lines, None, :, :seen].repeat_interleave(queries.shape[3], dim=2)
            self._mask = query.new_zeros(masked.shape).masked_fill_(masked, -torch.inf)
        output = scaled_dot_product_attention(
            queries.flatten(2, 3), keys[:lines, :, :seen], values[:lines, :, :seen], attn_mask=self._mask, scale=scale
        )
        return output.unflatten(2, (self._samples, -1))[line, :, sample].flatten(1, 2)[:, None]

    def store(self, key: Tensor, value: Tensor, lines: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Write [tokens, heads, width] keys and values into the cache of the layer whose turn it is."""
        if self._layer == len(self._cache):
            # Zeros, because a masked NaN would still reach the output.
            most_lines, _, most_columns = self._visible.shape
            keys, values = (x.new_zeros(most_lines, x.shape[1], most_columns, x.shape[2]) for x in (key, value))
            self._cache.append((keys, values))
        keys, values = self._cache[self._layer]
        keys[lines, :, columns], values[lines, :, columns] = key, value
        self._layer += 1
        return keys, values

    def _decode(self) -> Tensor:
        line, sample, position, column, tokens = self._inputs[:, : self._width]
        self._visible[line, sample, column] = self._visible.new_ones(())
        try:
            return self._run(input_ids=tokens[:, None], position_ids=position[:, None], shared_attention=self)[:, 0]
        finally:
            self._mask = None

    def _run(self, **inputs: Any) -> Tensor:
        self._layer = 0
        return self._backbone(**inputs, use_cache=False)[0]

    def _free_lines(self) -> NDArray[np.int64]:
        return np.setdiff1d(np.arange(self._lines), self._places[_LINE])

    def _columns_for(self, longest_prompt: int) -> int:
        prompt = _rounded_up(longest_prompt, _STATIC_PROMPT) if self._static else longest_prompt
        return _rounded_up(prompt + self._samples * (self._max_new_tokens - 1), _ALIGNMENT)


class _Prefill:
    """Attention over packed prompts that also fills the decoder's cache."""

    def __init__(self, decoder: SharedPromptDecoder, packed: PackedAttention, lines: Tensor, columns: Tensor) -> None:
        self._decoder, self._packed, self._lines, self._columns = decoder, packed, lines, columns
        self.read = packed.read

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        self._decoder.store(key[0].transpose(0, 1), value[0].transpose(0, 1), self._lines, self._columns)
        return self._packed.attend(query, key, value, scale, extras)


class PaddedDecoder:
    """A decoder on the model's own attention and cache, for architectures that cannot be packed.

    It prefills each prompt once, left-padded, and then copies its cache for each sample. It admits no more prompts
    until the whole batch has ended.
    """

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
        """Return the next token's logits. A model without a standard cache reads the whole text for each token."""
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


def _rounded_up(count: int, unit: int) -> int:
    return count + -count % unit


def _power_of_two(count: int) -> int:
    return 1 << max(0, count - 1).bit_length()
