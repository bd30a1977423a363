"""The states of a model's recurrent and convolutional layers while it decodes: one set for each live sequence."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from rloom.engine.ranks import to_device
from rloom.models import recurrent_kernels
from rloom.models.recurrent import PackedRecurrence, Recurrence, recurrent_layer_count
from rloom.models.recurrent_kernels import DeltaInputs, Segments, activated, normalised
from rloom.models.tiles import Shapes

States = dict[str, Tensor]  # of one sequence, in all layers


class StateCache:
    """The recurrent states of up to `capacity` sequences. For a model without such layers it holds nothing.

    The live sequences fill the first slots, in any order. A step brings its few inputs into the order of the slots, and
    so reads the states, which are far larger, where they lie.

    A step changes no state: it notes what its token adds, and `advance` adds that. So a step can be run twice, as the
    trial of a CUDA graph does, and all layers advance in the same few kernels. No tensor moves once it is made.
    """

    def __init__(self, model: PreTrainedModel, capacity: int, device: torch.device) -> None:
        self._layers, self._device = recurrent_layer_count(model), device
        self._slots = np.empty(0, dtype=np.int64)  # of the live sequences, in the order of the batch
        self._tensors = _Tensors(self._layers, capacity)
        self._indices = torch.zeros(2, capacity, dtype=torch.int64, device=device)  # each row's slot; each slot's row
        self._width, self._is_prepared = 0, False

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def prefill(self, rows: Shapes) -> Recurrence:
        """Return the `recurrence` of a packed pass whose branches, even empty ones, join the live sequences."""
        first, end = len(self._slots), len(self._slots) + sum(len(branches) for _, branches in rows)
        self._slots, self._is_prepared = np.append(self._slots, np.arange(first, end)), False
        return _Prefill(self._tensors, PackedRecurrence(rows, self._device), slice(first, end))

    def copy_of(self, line: int) -> States:
        """Return the states of one live sequence, for a pause."""
        return {name: tensor[:, self._slots[line]].clone() for name, tensor in self._tensors.items()}

    def resume(self, states: Sequence[States], lengths: NDArray[np.int64]) -> Recurrence:
        """Return the `recurrence` of a pass in which paused sequences read so many tokens each, and so go on."""
        slots = slice(len(self._slots), len(self._slots) + len(states))
        self._slots, self._is_prepared = np.append(self._slots, np.arange(slots.start, slots.stop)), False
        for name, tensor in self._tensors.items():
            tensor[:, slots] = torch.stack([each[name] for each in states], dim=1)
        return _Continuation(self._tensors, slots, lengths, self._device)

    def keep(self, survivors: NDArray[np.int64]) -> None:
        """Continue with only these of the live sequences. Those in the last slots move to the freed ones."""
        self._slots, self._is_prepared = self._slots[survivors], False
        outside = self._slots >= len(self._slots)
        sources, free = self._slots[outside], np.setdiff1d(np.arange(len(self._slots)), self._slots)
        self._slots[outside] = free
        if self._tensors and len(free):
            source, target = to_device(np.stack([sources, free]), self._device)
            for tensor in self._tensors.values():
                tensor.index_copy_(1, target, tensor.index_select(1, source))

    def prepare(self, width: int) -> None:
        """Get ready for a step of `width` rows: the live sequences, and then copies of the first."""
        if self._layers and not (self._is_prepared and width == self._width):
            indices = np.stack([self._slots, np.argsort(self._slots)])
            filler = np.repeat(indices[:, :1], width - len(self._slots), axis=1)
            self._indices[:, :width] = to_device(np.hstack([indices, filler]), self._device)
        self._width, self._is_prepared = width, True

    def step(self) -> Recurrence:
        """Return the `recurrence` of one pass, which has a token for each row."""
        return _Step(self._tensors, *self._indices[:, : self._width])

    def advance(self) -> None:
        """Take the last step's tokens into the states. Call it once after each step."""
        live = {name: tensor[:, : len(self._slots)] for name, tensor in self._tensors.items()}
        if "window" in live:
            live["window"][:, :, :-1] = live["window"][:, :, 1:].clone()
        if "state" in live:
            live["state"].mul_(live["decay"]).addcmul_(live["key"].mT, live["update"])


class _Tensors(dict[str, Tensor]):
    """The cache's tensors by name, [layers, slots, ...] each. The first prefill shows their shapes, and makes them."""

    def __init__(self, layers: int, slots: int) -> None:
        self._sizes = layers, slots

    def make(self, like: Tensor, **shapes: tuple[int, ...]) -> None:
        for name in shapes.keys() - self.keys():
            self[name] = like.new_zeros(*self._sizes, *shapes[name])


class _Prefill:
    """The recurrent layers of a packed pass, which also leave each branch's final states in its slot."""

    def __init__(self, tensors: _Tensors, packed: PackedRecurrence, slots: slice) -> None:
        self._tensors, self._packed, self._slots = tensors, packed, slots
        self._convolutions, self._delta_rules = itertools.count(), itertools.count()

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        self._tensors.make(inputs, window=weight.T.shape)
        self._tensors["window"][next(self._convolutions), self._slots, :-1] = self._packed.last_inputs(inputs, weight)
        return self._packed.convolve(inputs, weight, bias, activation)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        output, states = self._packed.delta_rule_with_states(inputs)
        _, heads, keys, values = states.shape
        shapes = {"decay": (heads, 1, 1), "key": (heads, 1, keys), "update": (heads, 1, values)}
        self._tensors.make(states, state=(heads, keys, values), **shapes)
        self._tensors["state"][next(self._delta_rules), self._slots] = states
        return output


class _Continuation:
    """The recurrent layers of a pass in which each sequence goes on from its slot's states, and leaves new ones."""

    def __init__(self, tensors: _Tensors, slots: slice, lengths: NDArray[np.int64], device: torch.device) -> None:
        self._tensors, self._slots, self._lengths, self._device = tensors, slots, lengths, device
        self._convolutions, self._delta_rules = itertools.count(), itertools.count()

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        earlier, outputs = self._tensors["window"][next(self._convolutions), self._slots, :-1], []
        for before, new in zip(earlier, inputs.split(self._lengths.tolist()), strict=True):
            both = torch.cat([before, new])
            outputs.append(recurrent_kernels.convolution(both, weight, bias, activation))
            before.copy_(both[len(new) :])
        return torch.cat(outputs)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        states = self._tensors["state"][next(self._delta_rules), self._slots]
        segments = Segments(self._lengths.cumsum() - self._lengths, self._lengths, self._device)
        output, final = recurrent_kernels.delta_rule(inputs, segments, states.clone())
        states.copy_(final)
        return output


class _Step:
    """The recurrent layers of a decoding step. What it computes in a slot without a live sequence is never read."""

    def __init__(self, tensors: _Tensors, slots: Tensor, rows: Tensor) -> None:
        self._tensors, self._slots, self._rows = tensors, slots, rows
        self._convolutions, self._delta_rules = itertools.count(), itertools.count()

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        window = self._tensors["window"][next(self._convolutions), : len(inputs)]
        window[:, -1] = inputs.index_select(0, self._rows)
        output = (window * weight.T.contiguous().float()).sum(dim=1)
        return activated(output, bias, activation).to(inputs.dtype).index_select(0, self._slots)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        layer, (width, heads, _) = next(self._delta_rules), inputs.value.shape
        state, decay, key, update = (self._tensors[name][layer, :width] for name in ("state", "decay", "key", "update"))
        query, new_key, value, log_decay, beta = (x.index_select(0, self._rows).float() for x in inputs)
        both = torch.stack(normalised(query, new_key), dim=2).repeat_interleave(heads // query.shape[1], dim=1)
        decay.copy_(log_decay.exp()[..., None, None])
        key.copy_(both[:, :, 1:])
        by_query, by_key = (decay * (both @ state)).chunk(2, dim=2)
        update.copy_(beta[..., None, None] * (value[:, :, None] - by_key))
        # The query reads the state as it will be after `advance`.
        output = torch.addcmul(by_query, (both[:, :, :1] * key).sum(dim=-1, keepdim=True), update)
        return output.squeeze(2).to(inputs.value.dtype).index_select(0, self._slots)
