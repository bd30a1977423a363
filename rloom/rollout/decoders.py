"""The two decoders: one keeps a single KV cache of a prompt for all its samples, and one suits any architecture."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import Cache

from rloom.config.generation import GeneratingConfig
from rloom.engine.microbatches import runs_within, target_tokens
from rloom.engine.ranks import to_device
from rloom.models.attention import PackedAttention
from rloom.models.causal import CausalLM, ForwardMode
from rloom.models.packing import Row, joined, pack, padded
from rloom.rollout.graphs import CudaGraphRunner, graphs_for
from rloom.rollout.linear_layers import DecodingLinears

log = logging.getLogger(__name__)

_ALIGNMENT = 16  # with such column counts, CUDA's fused kernels take the mask without copying it
_STATIC_COLUMNS = 512  # static shapes grow by so many, or by up to a quarter
_STATIC_PROMPT = 256  # a static cache has room for a multiple of this, so that it suits the next rollout too
_LINE, _SAMPLE, _POSITION, _COLUMN = range(4)

# The argument's name differs between architectures and between releases of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Decoder(Protocol):
    """A model with a KV cache, which returns next-token logits: [sequences, vocabulary], in fp32, after temperature.

    It takes rows. Each of a row's completions starts one sequence, and holds the tokens that this has generated
    already, which are usually none.
    """

    def room_for(self, waiting: Sequence[Row]) -> int:
        """Return how many of these rows, from the first, it would admit now. While it is empty, that is at least 1."""

    def admit(self, rows: Sequence[Row]) -> Tensor:
        """Prefill these rows, and start their sequences in order after the current ones. Return only their logits."""

    def step(self, tokens: Tensor) -> Tensor:
        """Append one token to each current sequence."""

    def keep(self, survivors: NDArray[np.int64]) -> None:
        """Continue with only these of the current sequences, given in ascending order."""


class DecoderFactory:
    """The source of a sampler's decoders. It chooses and sizes one for each rollout."""

    def __init__(self, model: CausalLM, config: GeneratingConfig, device: torch.device) -> None:
        self._model, self._device = model, device
        self._batch_size, self._budget = config.rollout.batch_size, config.token_budget
        self.static_shapes = device.type != "cpu"  # a CPU pays for each spare sequence
        self.graphs = graphs_for(model, device, config.rollout.cuda_graphs)
        self._kept: SharedPromptDecoder | None = None  # the last rollout's decoder, whose cache the graphs use

    @contextmanager
    def open(self, rows: Sequence[Row], max_new_tokens: int) -> Iterator[Decoder]:
        """Provide the decoder for a rollout of these rows, in which no sequence draws more than `max_new_tokens`.

        It is kept, with its graphs, if its cache leaves room for training.
        """
        if self._model.mode is not ForwardMode.PACKED:
            yield PaddedDecoder(self._model, self._width(rows), self._device)
            return
        samples, longest, graphs = _largest(rows), max(len(row.prompt) for row in rows), self.graphs
        lines = min(len(rows), max(1, self._batch_size // samples))
        if self._kept is not None and self._kept.holds(lines, samples, longest, max_new_tokens):
            self._kept.start(lines, longest, self._budget)
        else:
            self._drop_cache()
            sizes = lines, samples, longest, max_new_tokens, self._budget
            self._kept = SharedPromptDecoder(self._model, *sizes, self._device, self.static_shapes, graphs)
        self._kept.waiting = len(rows)
        if graphs is not None:
            graphs.start_rollout(self._model)
        try:
            yield self._kept
        except Exception:
            self._drop_cache()
            raise
        finally:
            if self._kept is not None and not (graphs is not None and graphs.can_keep(self._kept.cache_bytes)):
                self._drop_cache()

    def shrink(self, rows: Sequence[Row]) -> bool:
        """Halve the batch and the prefill after these rows ran out of memory, for later rollouts too.

        Return False if the batch is down to one row.
        """
        width, largest = self._width(rows), _largest(rows)
        if width == largest:
            return False
        tokens = sum(len(row.prompt) + sum(map(len, row.completions)) for row in rows)
        self._batch_size, self._budget = max(1, width // largest // 2) * largest, max(1, min(self._budget, tokens) // 2)
        log.warning("Sampling ran out of memory, and continues with %d sequences at a time.", self._batch_size)
        return True

    def _width(self, rows: Sequence[Row]) -> int:
        """Return the most sequences to decode at a time. A row is never split."""
        return max(_largest(rows), min(self._batch_size, sum(len(row.completions) for row in rows)))

    def _drop_cache(self) -> None:
        self._kept = None
        if self.graphs is not None:
            self.graphs.clear()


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
        self.waiting = 0  # how many rows are still to be admitted
        self.start(lines, longest_prompt, budget)

    def holds(self, lines: int, samples: int, longest_prompt: int, max_new_tokens: int) -> bool:
        """Whether its cache has room for such a rollout."""
        most_lines, cached_samples, columns = self._visible.shape
        alike = samples == cached_samples and max_new_tokens == self._max_new_tokens
        return alike and lines <= most_lines and self._columns_for(longest_prompt) <= columns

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

    def room_for(self, waiting: Sequence[Row]) -> int:
        """It admits several rows at a time, since each prefill holds up all other sequences."""
        free = len(self._free_lines())
        return min(free, len(waiting)) if 8 * free >= self._lines else 0

    def admit(self, rows: Sequence[Row]) -> Tensor:
        if any(len(row.completions) != self._samples or any(map(len, row.completions)) for row in rows):
            raise NotImplementedError("This decoder only starts whole groups.")
        prompts, self.waiting = [row.prompt for row in rows], self.waiting - len(rows)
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

    def keep(self, survivors: NDArray[np.int64]) -> None:
        self._places = self._places[:, survivors]
        alive = np.unique(self._places[_LINE])
        lines = _power_of_two(len(alive)) if self._static else len(alive)
        # The cache is not compacted for each finished group, since that copies lines and changes the shapes.
        if self.waiting <= 0 and len(alive) and lines <= 0.75 * self._lines:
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

    It prefills each prompt once, left-padded, and then copies its cache for each sample. A sequence that has tokens
    already is prefilled with a copy of its prompt, since padding between the two would reach a window or a recurrent
    state. It admits no more rows until the whole batch has ended.
    """

    def __init__(self, model: CausalLM, width: int, device: torch.device) -> None:
        self._model, self._temperature = model.pretrained, model.temperature
        self._width, self._device, self._is_empty = width, device, True
        self._arguments = inspect.signature(self._model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), None)
        self._cache: Cache | None = None

    def room_for(self, waiting: Sequence[Row]) -> int:
        if not self._is_empty:
            return 0
        return int((np.cumsum([len(row.completions) for row in waiting[: self._width]]) <= self._width).sum())

    def admit(self, rows: Sequence[Row]) -> Tensor:
        lines: dict[tuple[int, ...], int] = {}  # the number of each different text
        texts = [(*row.prompt.tolist(), *tokens.tolist()) for row in rows for tokens in row.completions]
        copies = np.array([lines.setdefault(text, len(lines)) for text in texts])
        self._ids, self._mask = padded(list(lines), self._device, left=True)
        logits = self._run()
        self.keep(copies)
        return logits[to_device(copies, self._device)]

    def step(self, tokens: Tensor) -> Tensor:
        self._ids = torch.cat([self._ids, tokens[:, None]], dim=1)
        self._mask = torch.cat([self._mask, torch.ones_like(tokens)[:, None]], dim=1)
        return self._run()

    def keep(self, survivors: NDArray[np.int64]) -> None:
        self._is_empty = not len(survivors)
        if self._is_empty:
            self._cache = None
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


def _largest(rows: Sequence[Row]) -> int:
    return max(len(row.completions) for row in rows)


def _rounded_up(count: int, unit: int) -> int:
    return count + -count % unit


def _power_of_two(count: int) -> int:
    return 1 << max(0, count - 1).bit_length()
