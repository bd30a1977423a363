"""The decoder of packed models. A token's cost, and the cache's memory, follow the sequences that are alive."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rloom.engine.microbatches import runs_within, target_tokens
from rloom.engine.ranks import to_device
from rloom.models.attention import AttentionOptions, PackedAttention
from rloom.models.causal import CausalLM
from rloom.models.packing import Row, joined, pack
from rloom.records import TokenIds
from rloom.rollout import paged_attention
from rloom.rollout.continuation import ContinuedAttention
from rloom.rollout.graphs import CudaGraphRunner
from rloom.rollout.kv_cache import CacheSize, Integers, PagedCache, PagePool, Sequences, StepInputs, power_of_two
from rloom.rollout.linear_layers import DecodingLinears
from rloom.rollout.paged_attention import Heads, PlainPagedAttention
from rloom.rollout.states import StateCache, States
from rloom.rollout.tracing import TraceRunner

_CACHED_PER_NEW = 4  # a pass counts this many cached tokens as one, since they only go through attention


class _Layer(NamedTuple):
    """A layer that attends. Layers are numbered in the order of their calls."""

    cache: PagedCache
    heads: Heads
    uses_kernel: bool


class PagedDecoder:
    """A `Decoder` on a paged KV cache, in which a prompt's samples share its pages.

    A finished sample frees its pages and its place in the batch, and the last of a row frees the prompt's pages. The
    cache grows as it is needed, so running out of memory raises, and never evicts or changes a sequence. A paused
    one leaves the batch, and keeps its pages, its states and its claim to a place.

    With `static` shapes a step reads and writes only tensors that stay in place, so it can be compiled or graphed. The
    batch is then filled up to a power of two with copies of its first sequence, which write what that one writes.
    """

    can_resume = True

    def __init__(
        self,
        model: CausalLM,
        size: CacheSize,
        budget: int,
        device: torch.device,
        static: bool = False,
        graphs: CudaGraphRunner | None = None,
        traces: TraceRunner | None = None,
    ) -> None:
        self._model, self._backbone, self._device = model, model.backbone, device
        self._graphs, self._traces = graphs, traces
        self._inputs, self._capacity = StepInputs(device, static), size.sequences
        self._states = StateCache(model.pretrained, size.sequences, device)
        self._caches: dict[int | None, PagedCache] = {}  # by sliding window. The first prefill shows which there are.
        self._layers: list[_Layer] = []
        self.start(size, budget)

    def suits(self, size: CacheSize) -> bool:
        """Whether its cache can serve such a rollout."""
        return size.page_sizes == self._size.page_sizes and size.sequences <= self._capacity

    def start(self, size: CacheSize, budget: int) -> None:
        """Begin a rollout. Its shapes follow from its own sizes, so that earlier ones cannot change its rounding."""
        self._size, self._budget = size, budget
        self._linears = DecodingLinears(self._model.pretrained, size.sequences)
        self._live, self._admitted = Sequences.of([], 0), 0
        self._paused: dict[int, tuple[Sequences, States]] = {}
        self.keep(np.empty(0, dtype=np.int64))
        for paged in self._caches.values():
            paged.start(size)

    @property
    def cache_bytes(self) -> int:
        return self._states.nbytes + sum(paged.nbytes for paged in self._caches.values())

    def room_for(self, waiting: Sequence[Row]) -> int:
        """It admits an eighth of a batch or more at a time, since each prefill holds up all other sequences."""
        size, free = self._size, self._size.sequences - len(self._live.ids) - len(self._paused)
        if not waiting or len(waiting[0].completions) > free:
            return 0
        held = self._held.prompt_lengths[np.unique(self._held.prompts, return_index=True)[1]]
        lengths, samples = np.array([(len(row.prompt), len(row.completions)) for row in waiting[:free]]).T
        pages = size.prompts.pages_for(held).sum() + size.prompts.pages_for(lengths).cumsum()
        count = int(((samples.cumsum() <= free) & (pages <= size.prompts.pages)).sum())
        is_worthwhile = not len(held) or count == len(waiting) or 8 * samples[:count].sum() >= size.sequences
        return count if is_worthwhile else 0

    def admit(self, rows: Sequence[Row]) -> Tensor:
        joining = Sequences.of(rows, self._admitted)
        self._live, self._admitted = self._live.followed_by(joining), self._admitted + len(joining.ids)
        self._update_pages()
        pieces = [piece for row in rows for piece in _within_budget(row, self._budget)]
        sizes = [len(piece.prompt) + sum(map(len, piece.completions)) for piece in pieces]
        bounds, logits = np.cumsum([0, *(len(piece.completions) for piece in pieces)]), []
        for run in runs_within(sizes, target_tokens(self._budget, self._device.type)):
            sequences = joining.select(np.arange(bounds[run[0]], bounds[run[-1] + 1]))
            logits.append(self._prefill([pieces[number] for number in run], sequences))
        return torch.cat(logits)

    def step(self, tokens: Tensor) -> Tensor:
        live = self._live
        columns = (live.positions - live.prompt_lengths) % self._size.completions.page
        if self._pages_are_stale or not columns.all():
            self._update_pages()
        if filler := len(self._batch) - len(tokens):
            tokens = torch.cat([tokens, tokens[:1].expand(filler)])
        places = self._inputs.put("places", np.array([live.positions, columns]).take(self._batch, axis=1))
        self._states.prepare(len(tokens))
        # The logits are left out of a graph, which would hold on to a tensor of their size.
        with self._linears.in_use():
            hidden = self._run(self._inputs.put("tokens", tokens), *places)
            logits = self._model.logits(hidden[: len(live.ids)])
        self._states.advance()
        live.positions[:] += 1
        return logits

    def keep(self, survivors: Integers) -> None:
        self._live, self._pages_are_stale = self._live.select(survivors), True
        self._states.keep(survivors)

    def pause(self, key: int, line: int) -> None:
        self._paused[key] = self._live.select(np.array([line])), self._states.copy_of(line)

    def release(self, keys: Iterable[int]) -> None:
        for key in keys:
            del self._paused[key]

    def resume(self, tokens: Mapping[int, TokenIds]) -> Tensor:
        keys, logits = list(tokens), []
        sizes = [len(tokens[key]) + int(self._paused[key][0].positions[0]) // _CACHED_PER_NEW for key in keys]
        for run in runs_within(sizes, target_tokens(self._budget, self._device.type)):
            logits.append(self._continue({keys[number]: tokens[keys[number]] for number in run}))
        return torch.cat(logits)

    @property
    def _held(self) -> Sequences:
        """The live sequences, and then the paused ones."""
        return self._live.followed_by(*(sequence for sequence, _ in self._paused.values()))

    def _continue(self, tokens: Mapping[int, TokenIds]) -> Tensor:
        """Run paused sequences' new tokens as one pass over their cache, and return the logits that follow them."""
        sequences, states = zip(*map(self._paused.pop, tokens), strict=True)
        joining, others = Sequences.followed_by(*sequences), self._held
        lengths, device = np.array(list(map(len, tokens.values()))), self._device
        for paged in self._caches.values():
            paged.hold(others.followed_by(joining), np.append(np.ones_like(others.ids), lengths))
        positions = [start + np.arange(length) for start, length in zip(joining.positions, lengths, strict=True)]
        hidden = self._backbone(
            input_ids=joined(list(tokens.values()), device)[None],
            position_ids=joined(positions, device)[None],
            shared_attention=ContinuedAttention([layer.cache for layer in self._layers], joining, lengths, device),
            recurrence=self._states.resume(states, lengths),
            use_cache=False,
        )[0][0]
        self._live = self._live.followed_by(joining._replace(positions=joining.positions + lengths))
        self._pages_are_stale = True
        with self._linears.in_use():
            return self._model.logits(hidden.index_select(0, to_device(lengths.cumsum() - 1, device)))

    def _update_pages(self) -> None:
        count = len(self._live.ids)
        self._batch = np.arange(min(power_of_two(count), self._size.sequences) if self._inputs.static else count)
        self._batch[count:] = 0
        for paged in self._caches.values():
            paged.update(self._held, count, self._batch)
        self._pages_are_stale = False

    def _run(self, *inputs: Tensor) -> Tensor:
        """Run `_decode` as a graph, from a trace, or plainly."""
        decode, caches = partial(self._decode, *inputs), self._caches.values()
        if self._graphs is not None:
            return self._graphs.run(decode, (len(self._batch), *(paged.tables.shapes for paged in caches)))
        if self._traces is not None and not self._states.nbytes:  # a step with recurrent states reads sizes
            cached = (tensor for paged in caches for tensor in paged.tensors)
            return self._traces.run(decode, [*inputs, *cached, *self._linears.copies])
        return decode()

    def _decode(self, tokens: Tensor, positions: Tensor, columns: Tensor) -> Tensor:
        """Run the model on one token of each line. This can be done twice without harm."""
        attention = _Step(self._layers, positions, columns)
        recurrence = self._states.step() if self._states.nbytes else None
        inputs = {"input_ids": tokens[:, None], "position_ids": positions[:, None], "recurrence": recurrence}
        return self._backbone(**inputs, shared_attention=attention, use_cache=False)[0][:, 0]

    def _prefill(self, rows: list[Row], sequences: Sequences) -> Tensor:
        """Run the rows as one packed pass that fills the cache, and return the logits of their sequences."""
        # `pack` takes a completion's last token for a target only.
        texts = [Row(row.prompt, [np.append(tokens, 0) for tokens in row.completions]) for row in rows]
        inputs = pack(texts, self._device, self._model.last_layer).inputs
        tokens = _PackedTokens.of(rows, sequences)
        inputs["shared_attention"] = _Prefill(inputs["shared_attention"], tokens, self._cache_of, self._device)
        inputs["recurrence"] = self._states.prefill([(len(r.prompt), [len(c) for c in r.completions]) for r in rows])
        hidden = self._backbone(**inputs, use_cache=False)[0][0]
        ends, copies = (to_device(index, self._device) for index in np.unique(tokens.ends, return_inverse=True))
        with self._linears.in_use():
            return self._model.logits(hidden.index_select(0, ends)).index_select(0, copies)

    def _cache_of(self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> PagedCache:
        """Return a layer's cache, which its first call sets up. The inputs are [tokens, heads, width] each."""
        if window not in self._caches:
            # No method of the decoder's, or the two would stay in memory until the next garbage collection.
            drop_graphs = self._graphs.clear if self._graphs is not None else lambda: None
            self._caches[window] = PagedCache(self._size, window, self._inputs, drop_graphs)
            self._caches[window].update(self._held, len(self._live.ids), self._batch)
        if layer == len(self._layers):
            self._caches[window].add_layer(layer, key, value)
            heads = Heads(query.shape[1], key.shape[1], key.shape[2], value.shape[2])
            suits = query.dtype == key.dtype == value.dtype
            uses_kernel = suits and paged_attention.obstacle(self._device, key.dtype, heads) is None
            self._layers.append(_Layer(self._caches[window], heads, uses_kernel))
        return self._layers[layer].cache


class _PackedTokens(NamedTuple):
    """Whose token stands at each position of a packed pass."""

    in_prompt: Integers  # [3, tokens]: its position in the pass, its prompt's id, and its offset in that prompt
    generated: Integers  # [3, tokens]: its position in the pass, its sequence's id, and its offset after the prompt
    ends: Integers  # [sequences]: the position in the pass of each one's last token

    @classmethod
    def of(cls, rows: list[Row], sequences: Sequences) -> "_PackedTokens":
        in_prompt, generated, ends, start = [], [], list[int](), 0

        def span(owner: int, length: int) -> Integers:
            return np.stack([start + np.arange(length), np.full(length, owner), np.arange(length)])

        for row in rows:
            in_prompt.append(span(sequences.prompts[len(ends)], len(row.prompt)))
            start += len(row.prompt)
            prompt_end = start - 1
            for tokens in row.completions:
                generated.append(span(sequences.ids[len(ends)], len(tokens)))
                start += len(tokens)
                ends.append(start - 1 if len(tokens) else prompt_end)
        return cls(np.hstack(in_prompt), np.hstack(generated), np.array(ends))


class _Prefill:
    """The attention of a packed pass, which also writes its keys and values to their pages."""

    def __init__(
        self, packed: PackedAttention, tokens: _PackedTokens, cache_of: Callable[..., PagedCache], device: torch.device
    ) -> None:
        self._packed, self._cache_of, self._layers = packed, cache_of, itertools.count()
        self._tokens, self._device = tokens, device
        self._addresses: dict[PagePool, Tensor] = {}
        self.read = packed.read

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        layer, (queries, keys, values) = next(self._layers), (x[0].transpose(0, 1) for x in (query, key, value))
        paged = self._cache_of(layer, queries, keys, values, AttentionOptions.of(extras).window)
        for pool, owned in ((paged.prompts, self._tokens.in_prompt), (paged.completions, self._tokens.generated)):
            if pool not in self._addresses:
                self._addresses[pool] = to_device(pool.addresses(*owned), self._device)
            tokens, pages, columns = self._addresses[pool]
            pool.write(layer, pages, columns, keys[tokens], values[tokens])
        return self._packed.attend(query, key, value, scale, extras)


class _Step:
    """The attention of a decoding step, whose inputs are [sequences, heads, 1, width] each."""

    def __init__(self, layers: list[_Layer], positions: Tensor, columns: Tensor) -> None:
        self._layers, self._positions, self._columns = enumerate(layers), positions, columns
        self._plain: dict[_Layer, PlainPagedAttention] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        (number, layer), options = next(self._layers), AttentionOptions.of(extras)
        paged = layer.cache
        paged.completions.write(number, paged.last_pages, self._columns, key.squeeze(2), value.squeeze(2))
        arguments = query.squeeze(2), paged.completions.layers[number], paged.prompts.layers[number], scale, options
        if layer.uses_kernel:
            return paged_attention.attend_with_kernel(*arguments, paged.tables, self._positions).unsqueeze(1)
        if layer not in self._plain:
            self._plain[layer] = PlainPagedAttention(paged.tables, self._positions, layer.heads, options.window)
        return self._plain[layer](*arguments).unsqueeze(1)


def _within_budget(row: Row, budget: int) -> list[Row]:
    """Cut a row whose sequences have more tokens than one pass may take. Each piece then computes the prompt again."""
    runs = runs_within([len(tokens) for tokens in row.completions], max(budget, len(row.prompt)))
    return [Row(row.prompt, [row.completions[number] for number in run]) for run in runs]
