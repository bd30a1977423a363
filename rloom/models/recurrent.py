"""Recurrent and convolutional layers over rows in which each branch starts from its prompt's final state.

In these layers only two functions mix tokens: a short convolution and, in Qwen's, the gated delta rule. Transformers
has no registry for them, as it has for attention, but it passes them the model's keyword arguments. So both are wrapped
where the layers look them up. A call with a `recurrence` goes to that object, and any other to transformers' own code.
The projections, gates and norms stay the model's, and each is called once a pass, whatever the rows hold.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from rloom.engine.ranks import to_device
from rloom.models import recurrent_kernels
from rloom.models.recurrent_kernels import DeltaInputs, Segments
from rloom.models.tiles import Shapes

# Transformers' classes that are known to mix tokens in no other way, with their names in a config's `layer_types`.
_LAYER_TYPES = {
    **dict.fromkeys(("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet"), "linear_attention"),
    **dict.fromkeys(("Lfm2ShortConv", "Lfm2MoeShortConv"), "conv"),
}
_CALLS = {"linear_attention": 2, "conv": 1}  # that a layer of each type makes to a `Recurrence`
# Of a token's output in the first such layer. A state that leaks or is lost changes a branch's first token by about 1.
# Even in float32 there is some rounding, where transformers calls a kernel that takes TF32.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 1e-2, 0.1


class Recurrence(Protocol):
    """The object, given to a model as `recurrence`, that mixes the tokens in all of its recurrent layers."""

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        """Map [tokens, channels] to the same shape, by a causal convolution with a [channels, taps] weight."""

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        """Return the outputs of the gated delta rule, [tokens, heads, value width]."""


def shared_layer_types(model: nn.Module) -> set[str]:
    """Return the types of the model's recurrent and convolutional layers that can share a prompt."""
    return {_LAYER_TYPES[type(layer).__name__] for layer in _layers(model)}


def recurrent_layer_count(model: PreTrainedModel) -> int:
    """Count the layers that call a `Recurrence` in each pass."""
    return len(_shared_layers(model))


def accept_recurrence(model: nn.Module) -> None:
    """Make the model's recurrent layers, like all others of their class, use the `recurrence` that a pass is given."""
    for namespace in (vars(sys.modules[type(layer).__module__]) for layer in _layers(model)):
        for name, wrapper in (("causal_conv1d_fn", _convolution), ("torch_chunk_gated_delta_rule", _delta_rule)):
            if name in namespace and getattr(namespace[name], "func", None) is not wrapper:
                namespace[name] = partial(wrapper, namespace[name])


class PackedRecurrence:
    """The recurrent layers over one packed row: a prompt, its branches, the next prompt, and so on.

    Each prompt starts from an empty state. Each branch starts from its prompt's final state, through which its gradient
    flows back.
    """

    def __init__(self, rows: Shapes, device: torch.device) -> None:
        self.rows, self._device = rows, device
        self.calls = 0  # by which the start-up trial knows that no layer has mixed the row's tokens by itself
        self._windows: dict[int, _Windows] = {}

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        self.calls += 1
        windows = self._windows_of(weight)
        output = recurrent_kernels.convolution(windows.spread(inputs), weight, bias, activation)
        return output.index_select(0, windows.outputs)

    def last_inputs(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Return the convolution's state after each branch: its last inputs, [branches, taps - 1, channels]."""
        windows = self._windows_of(weight)
        return windows.spread(inputs)[windows.branch_ends]

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        self.calls += 1
        return self.delta_rule_with_states(inputs)[0]

    def delta_rule_with_states(self, inputs: DeltaInputs) -> tuple[Tensor, Tensor]:
        """Also return the state after each branch, in fp32: [branches, heads, key width, value width]."""
        layout, (_, heads, value_width) = self._layout, inputs.value.shape
        empty = inputs.value.new_zeros(len(self.rows), heads, inputs.key.shape[-1], value_width, dtype=torch.float32)
        of_prompts, states = layout.prompts.run(inputs, empty)
        of_branches, states = layout.branches.run(inputs, states.index_select(0, layout.branch_rows))
        return torch.cat([of_prompts, of_branches]).index_select(0, layout.packed_order), states

    @cached_property
    def _layout(self) -> "_Layout":
        return _Layout(self.rows, self._device)

    def _windows_of(self, weight: Tensor) -> "_Windows":
        if (taps := weight.shape[1]) not in self._windows:
            self._windows[taps] = _Windows(self.rows, taps - 1, self._device)
        return self._windows[taps]


class RecurrenceProbe:
    """The outputs of a model's recurrent layers in a padded pass and in a packed one of the same rows.

    Comparing log-probs is not enough: a state reaches few tokens of a short probe, and may move them by less than
    rounding does. In the first such layer there has been little rounding yet, and each token can be compared.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._outputs = model, list[list[Tensor]]()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record one pass. The first is the padded one."""
        outputs: list[Tensor] = []
        self._outputs.append(outputs)
        with ExitStack() as hooks:
            for layer in _layers(self._model):
                hooks.enter_context(layer.register_forward_hook(lambda _, __, output: outputs.append(output.float())))
            yield

    def objection(self, inputs: dict[str, Any]) -> str | None:
        """Return why the last pass, of these packed `inputs`, rules out packing, or None."""
        padded, packed = self._outputs[0], self._outputs[-1]
        if not padded:
            return None
        if inputs["recurrence"].calls < sum(_CALLS[kind] for kind in _shared_layers(self._model)):
            return "this release of transformers does not let its recurrent layers share a prompt"
        rounded = self._model.dtype != torch.float32 or getattr(self._model, "is_loaded_in_8bit", False)
        rows = _positions(inputs["recurrence"].rows)
        lines = [np.concatenate([prompt, branch]) for prompt, branches in rows for branch in branches]
        expected = torch.cat([line[: len(tokens)] for line, tokens in zip(padded[0], lines, strict=True)])
        actual = packed[0][0, to_device(np.concatenate(lines), expected.device)]
        sizes = expected.norm(dim=-1)
        allowed = (_ROUNDED_TOLERANCE if rounded else _EXACT_TOLERANCE) * sizes.clamp(min=sizes.mean())
        if ((actual - expected).norm(dim=-1) <= allowed).all():
            return None
        return "its recurrent layers do not keep the states of packed sequences apart"


class _Stage:
    """Runs of tokens that the delta rule takes in one call. An empty run keeps its state."""

    def __init__(self, runs: list[NDArray[np.int64]], device: torch.device) -> None:
        filled = np.flatnonzero([len(run) for run in runs])
        starts, lengths = np.array([(runs[n][0], len(runs[n])) for n in filled], np.int64).reshape(-1, 2).T
        self.segments, self._filled = Segments(starts, lengths, device), to_device(filled, device)

    def run(self, inputs: DeltaInputs, states: Tensor) -> tuple[Tensor, Tensor]:
        if not len(self._filled):
            return inputs.value.new_empty(0, *inputs.value.shape[1:]), states
        outputs, final = recurrent_kernels.delta_rule(inputs, self.segments, states.index_select(0, self._filled))
        return outputs, states.index_copy(0, self._filled, final)


class _Layout:
    """A packed row as the delta rule takes it: all prompts, and then all branches."""

    def __init__(self, rows: Shapes, device: torch.device) -> None:
        positions = _positions(rows)
        self.prompts = _Stage([prompt for prompt, _ in positions], device)
        self.branches = _Stage([branch for _, branches in positions for branch in branches], device)
        self.branch_rows = to_device(np.repeat(np.arange(len(rows)), [len(branches) for _, branches in rows]), device)
        tokens = np.concatenate([self.prompts.segments.tokens, self.branches.segments.tokens])
        self.packed_order = to_device(np.argsort(tokens), device)


class _Windows:
    """A packed row as a convolution takes it, with `reach` inputs put before each prompt and each branch.

    Those are zeros for a prompt, and the prompt's last inputs for a branch. No window then spans two sequences.
    """

    def __init__(self, rows: Shapes, reach: int, device: torch.device) -> None:
        lengths = np.array([length for prompt, branches in rows for length in (prompt, *branches)])
        is_branch = np.array([number > 0 for _, branches in rows for number in range(1 + len(branches))])
        row, ends = np.cumsum(~is_branch) - 1, np.cumsum(lengths + reach)
        outputs = np.arange(lengths.sum()) + reach * np.repeat(np.arange(len(lengths)), lengths)
        last = ends[:, None] - reach + np.arange(reach)  # of a short run, these reach into what is put before it
        self._size, self.outputs, self.branch_ends = (
            int(ends[-1]),
            *(to_device(index, device) for index in (outputs, last[is_branch])),
        )
        self._inputs, self._prompt_ends, self._branch_rows, self._before_branches = (
            to_device(index, device)
            for index in (outputs + reach, last[~is_branch], row[is_branch], (last - lengths[:, None])[is_branch])
        )

    def spread(self, inputs: Tensor) -> Tensor:
        spread = inputs.new_zeros(self._size, inputs.shape[1]).index_copy_(0, self._inputs, inputs)
        # Hand them on in fp32, so that the backward pass sums the branches' gradients for their prompt in fp32.
        handed = spread[self._prompt_ends].float().index_select(0, self._branch_rows).to(inputs.dtype)
        return spread.index_copy_(0, self._before_branches.flatten(), handed.flatten(0, 1))


def _positions(rows: Shapes) -> list[tuple[NDArray[np.int64], list[NDArray[np.int64]]]]:
    """Return where each prompt and its branches lie in the packed row."""
    positions, start = [], 0
    for prompt, branches in rows:
        bounds = start + np.cumsum([0, prompt, *branches])
        first, *others = map(np.arange, bounds[:-1], bounds[1:])
        positions.append((first, others))
        start = bounds[-1]
    return positions


def _shared_layers(model: PreTrainedModel) -> list[str]:
    """Return the type of each layer that calls a `Recurrence` in a pass."""
    shared = shared_layer_types(model)
    return [kind for kind in getattr(model.config.get_text_config(), "layer_types", None) or () if kind in shared]


def _layers(model: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in model.modules()
        if type(module).__name__ in _LAYER_TYPES and type(module).__module__.startswith("transformers.")
    ]


def _convolution(original: Any, *args: Any, recurrence: Recurrence | None = None, **kwargs: Any) -> Tensor:
    if recurrence is None:
        assert "shared_attention" not in kwargs, "a packed pass needs a `recurrence`, or its states would leak"
        return original(*args, **kwargs)
    inputs, weight, bias = args  # the inputs are [batch, channels, tokens]
    output = recurrence.convolve(inputs.mT.flatten(0, 1).to(weight.dtype), weight, bias, kwargs.get("activation"))
    return output.to(inputs.dtype).unflatten(0, (len(inputs), -1)).mT


def _delta_rule(
    original: Any, *args: Any, recurrence: Recurrence | None = None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    if recurrence is None:
        return original(*args, **kwargs)
    inputs = DeltaInputs(*(x.flatten(0, 1) for x in (*args, kwargs["g"], kwargs["beta"])))
    return recurrence.delta_rule(inputs).unflatten(0, (len(args[0]), -1)), None
