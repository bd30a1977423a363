"""What a sampler asks of a decoder, how it gets one, and the decoder that suits any architecture."""

import inspect
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import Cache

from rloom.config.generation import GeneratingConfig
from rloom.engine.ranks import to_device
from rloom.models.causal import CausalLM, ForwardMode
from rloom.models.packing import Row, padded
from rloom.records import TokenIds
from rloom.rollout.graphs import graphs_for
from rloom.rollout.kv_cache import CacheSize
from rloom.rollout.paged_decoder import PagedDecoder
from rloom.rollout.tracing import TraceRunner

log = logging.getLogger(__name__)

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

    def pause(self, key: int, line: int) -> None:
        """Put one of the current sequences aside under this key. Then leave it out of `keep`."""

    @property
    def can_resume(self) -> bool: ...

    def resume(self, tokens: Mapping[int, TokenIds]) -> Tensor:
        """Append these tokens to paused sequences, which go on in order after the current ones. Return their logits."""

    def release(self, keys: Iterable[int]) -> None:
        """Forget these paused sequences."""


class DecoderFactory:
    """The source of a sampler's decoders. It chooses and sizes one for each rollout."""

    def __init__(self, model: CausalLM, config: GeneratingConfig, device: torch.device) -> None:
        self._model, self._device = model, device
        self._batch_size, self._budget = config.rollout.batch_size, config.token_budget
        self.static_shapes = device.type != "cpu"  # a CPU pays for each spare sequence
        self.graphs = graphs_for(model, device, config.rollout.cuda_graphs)
        self.traces = TraceRunner() if device.type == "cpu" else None
        self._kept: PagedDecoder | None = None  # the last rollout's decoder, whose cache the graphs use

    @property
    def cache_bytes(self) -> int:
        """The size of the paged cache, with the recurrent states."""
        return 0 if self._kept is None else self._kept.cache_bytes

    @contextmanager
    def open(self, rows: Sequence[Row], max_new_tokens: int) -> Iterator[Decoder]:
        """Provide the decoder for a rollout of these rows, in which no sequence draws more than `max_new_tokens`.

        It is kept, with its graphs, if its cache leaves room for training.
        """
        if self._model.mode is not ForwardMode.PACKED:
            yield PaddedDecoder(self._model, self._width(rows), self._device)
            return
        width, graphs = self._width(rows), self.graphs
        size = CacheSize.of(rows, width, max_new_tokens, self.static_shapes)
        if self._kept is not None and self._kept.suits(size):
            self._kept.start(size, self._budget)
        else:
            self._drop_cache()
            self._kept = PagedDecoder(
                self._model, size, self._budget, self._device, self.static_shapes, graphs, self.traces
            )
        if graphs is not None:
            graphs.start_rollout(self._model)
        if self.traces is not None:
            self.traces.start_rollout(self._model, max_new_tokens)
        try:
            yield self._kept
        except Exception:
            self._drop_cache()
            raise
        finally:
            if self.traces is not None:
                self.traces.end_rollout()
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


class PaddedDecoder:
    """A decoder on the model's own attention and cache, for architectures that cannot be packed.

    It prefills each prompt once, left-padded, and then copies its cache for each sample. A sequence that has tokens
    already is prefilled with a copy of its prompt, since padding between the two would reach a window or a recurrent
    state. It admits no more rows until the whole batch has ended. Paused sequences resume only once no other runs, and
    are prefilled again, since the model's cache cannot grow in one line alone.
    """

    def __init__(self, model: CausalLM, width: int, device: torch.device) -> None:
        self._model, self._temperature = model.pretrained, model.temperature
        self._width, self._device, self._is_empty = width, device, True
        self._arguments = inspect.signature(self._model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), None)
        self._cache: Cache | None = None
        self._paused: dict[int, list[int]] = {}

    @property
    def can_resume(self) -> bool:
        return self._is_empty

    def room_for(self, waiting: Sequence[Row]) -> int:
        if self._paused or not self._is_empty:
            return 0
        return int((np.cumsum([len(row.completions) for row in waiting[: self._width]]) <= self._width).sum())

    def admit(self, rows: Sequence[Row]) -> Tensor:
        return self._start([(*row.prompt.tolist(), *tokens.tolist()) for row in rows for tokens in row.completions])

    def pause(self, key: int, line: int) -> None:
        self._paused[key] = self._ids[line][self._mask[line].bool()].tolist()

    def resume(self, tokens: Mapping[int, TokenIds]) -> Tensor:
        return self._start([(*self._paused.pop(key), *new.tolist()) for key, new in tokens.items()])

    def release(self, keys: Iterable[int]) -> None:
        for key in keys:
            del self._paused[key]

    def _start(self, texts: Sequence[tuple[int, ...]]) -> Tensor:
        lines: dict[tuple[int, ...], int] = {}  # the number of each different text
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
