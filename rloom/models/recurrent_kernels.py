"""The gated delta rule and the short causal convolution, in plain torch and by the kernels that a GPU may have.

For each head, the delta rule keeps a [key width, value width] state S. A token changes it and then reads it:

    S <- decay S,    u = beta (v - k S),    S <- S + k^T u,    output = q S
"""

import importlib
import logging
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.activations import ACT2FN

from rloom import fast_paths
from rloom.engine.ranks import to_device
from rloom.errors import first_line

log = logging.getLogger(__name__)

_CPU_CHUNK, _GPU_CHUNK = 32, 64  # a CPU pays for the square of a chunk, and a GPU for each step from one to the next
_NORM_EPSILON = 1e-6  # as in the models' own code and in flash-linear-attention
_TRIAL_LENGTHS = [9, 1, 140, 64, 3]
_TRIAL_TOLERANCE = 0.03  # of the norm. Rounding to bfloat16 explains a third of it, and a lost state gives about 1.


class DeltaInputs(NamedTuple):
    """What each token gives the delta rule. Several value heads in a row may share one query and key head."""

    query: Tensor  # [tokens, key heads, key width], not yet normalised
    key: Tensor  # the same
    value: Tensor  # [tokens, heads, value width]
    log_decay: Tensor  # [tokens, heads]
    beta: Tensor  # [tokens, heads]


class Segments:
    """Runs of tokens in a packed row, none of them empty, each of which carries a state of its own."""

    def __init__(self, starts: NDArray[np.int64], lengths: NDArray[np.int64], device: torch.device) -> None:
        self.starts, self.lengths, self.device = starts, lengths, device
        self.bounds = np.cumsum([0, *lengths])
        self.tokens = np.repeat(starts - self.bounds[:-1], lengths) + np.arange(self.bounds[-1])

    @cached_property
    def chunks(self) -> "_Chunks":
        return _Chunks(self, _CPU_CHUNK if self.device.type == "cpu" else _GPU_CHUNK)

    @cached_property
    def kernel_indices(self) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens and the bounds on the device, and the bounds on the host."""
        return to_device(self.tokens, self.device), to_device(self.bounds, self.device), torch.from_numpy(self.bounds)


class _Chunks:
    """Segments cut into chunks: all first chunks, then all second ones, and so on, with the longest segment in front.

    So the segments that reach a depth are always the first ones, and none is padded beyond its own last chunk.
    """

    def __init__(self, segments: Segments, size: int) -> None:
        order = np.argsort(-segments.lengths, kind="stable")
        starts, lengths = segments.starts[order], segments.lengths[order]
        depth, rank = np.nonzero(np.arange(0, lengths[0], size)[:, None] < lengths)
        offsets, ends = depth[:, None] * size + np.arange(size), lengths[rank, None]
        cells, real = (starts[rank, None] + np.minimum(offsets, ends - 1)).ravel(), offsets < ends
        cell_of = np.zeros(cells.max() + 1, np.int64)
        cell_of[cells[real.ravel()]] = np.flatnonzero(real)
        self.size, self.counts = size, np.bincount(depth).tolist()
        self.real = to_device(real.astype(np.float32), segments.device)[:, None, None, :, None]
        self.order, self.ranks, self._cells, self._token_cells = (
            to_device(index, segments.device) for index in (order, np.argsort(order), cells, cell_of[segments.tokens])
        )

    def gather(self, values: Tensor, key_heads: int) -> Tensor:
        """Map [tokens, heads, width] to fp32 [chunks, key heads, heads for each, tokens, width]."""
        cells = values.index_select(0, self._cells).unflatten(1, (key_heads, -1)).unflatten(0, (-1, self.size))
        return cells.permute(0, 2, 3, 1, 4).contiguous().float()

    def scatter(self, values: Tensor) -> Tensor:
        """Undo `gather`, for the segments' tokens in their order."""
        return values.permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1).index_select(0, self._token_cells)


def delta_rule(inputs: DeltaInputs, segments: Segments, states: Tensor) -> tuple[Tensor, Tensor]:
    """Run each segment from its state, of the fp32 [segments, heads, key width, value width] `states`.

    Return the outputs of the segments' tokens, [tokens, heads, value width], and the final states.
    """
    key, value = inputs.key, inputs.value
    suits = delta_rule_obstacle(value.device, value.dtype, *key.shape[1:], *value.shape[1:]) is None
    return (_fast_delta_rule if suits else _plain_delta_rule)(inputs, segments, states)


def convolution(inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """Convolve [tokens, channels] with a [channels, taps] weight. The first taps - 1 tokens get no output."""
    channels, taps = weight.shape
    suits = convolution_obstacle(inputs.device, inputs.dtype, channels, taps, bias is not None, activation) is None
    return (_fast_convolution if suits else _plain_convolution)(inputs, weight, bias, activation)


def normalised(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Scale keys to length 1, and queries to length 1 / sqrt(width)."""
    query_scale, key_scale = ((x.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt() for x in (query, key))
    return query * (query_scale * query.shape[-1] ** -0.5), key * key_scale


def activated(values: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """Finish a convolution, whose channels come last."""
    values = values if bias is None else values + bias
    return values if activation is None else _activation(activation)(values)


def delta_rule_obstacle(
    device: torch.device, dtype: torch.dtype, key_heads: int, key_width: int, heads: int, value_width: int
) -> str | None:
    """Return why flash-linear-attention's kernel is not used for such heads, or None if it is used."""
    return _obstacle(device, dtype) or _delta_rule_fault(device, dtype, key_heads, key_width, heads, value_width)


def convolution_obstacle(
    device: torch.device, dtype: torch.dtype, channels: int, taps: int, has_bias: bool, activation: str | None
) -> str | None:
    """Return why causal-conv1d's kernel is not used for such a convolution, or None if it is used."""
    return _obstacle(device, dtype) or _convolution_fault(device, dtype, channels, taps, has_bias, activation)


def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """In float32, Triton's products would round their inputs to 10 bits."""
    return device.type == "cuda" and dtype == torch.bfloat16


def _plain_delta_rule(inputs: DeltaInputs, segments: Segments, states: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the rule a chunk at a time (Yang et al. 2024, Gated Delta Networks).

    Let S be the state before a chunk, d_i the decay from there to token i, and D_ij that from token j to token i. The
    chunk's updates then solve a triangular system, and so are linear in S:

        u_i + beta_i sum_{j < i} D_ij (k_i . k_j) u_j = beta_i v_i - beta_i d_i k_i S

    All chunks solve it at once. Only the step from one chunk's state to the next is taken in turn.
    """
    chunks, key_heads = segments.chunks, inputs.key.shape[1]
    query, key = normalised(chunks.gather(inputs.query, key_heads), chunks.gather(inputs.key, key_heads))
    value = chunks.gather(inputs.value, key_heads)
    # Padding neither decays the state nor adds to it.
    log_decay, beta = (chunks.gather(x[..., None], key_heads) * chunks.real for x in (inputs.log_decay, inputs.beta))
    log_total = log_decay.cumsum(dim=-2)
    from_start, to_end = log_total.exp(), (log_total[..., -1:, :] - log_total).exp()
    between = (log_total - log_total.mT).tril(-1).exp()

    right_sides = torch.cat([beta * value, (beta * from_start) * key], dim=-1)
    system = (key @ key.mT) * between * beta  # the solver reads only what lies below the diagonal
    solved = torch.linalg.solve_triangular(system, right_sides, upper=False, unitriangular=True)
    by_depth = (
        x.flatten(1, 2).split(chunks.counts)
        for x in (*solved.split([value.shape[-1], key.shape[-1]], dim=-1), key * to_end, from_start[..., -1:, :])
    )
    state, before, updates, finished = states.index_select(0, chunks.order), [], [], list[Tensor]()
    for constant, slope, keys, decay in zip(*by_depth, strict=True):
        if len(decay) < len(state):
            state, ended = state.split([len(decay), len(state) - len(decay)])
            finished.append(ended)
        before.append(state)
        updates.append(constant - slope @ state)
        state = torch.addcmul(keys.mT @ updates[-1], decay, state)

    before_chunk, update = (torch.cat(parts).unflatten(1, (key_heads, -1)) for parts in (before, updates))
    output = (query * from_start) @ before_chunk + ((query @ key.mT).tril() * between) @ update
    final = torch.cat([state, *reversed(finished)]).index_select(0, chunks.ranks)
    return chunks.scatter(output.to(inputs.value.dtype)), final


def _fast_delta_rule(inputs: DeltaInputs, segments: Segments, states: Tensor) -> tuple[Tensor, Tensor]:
    tokens, bounds, bounds_on_host = segments.kernel_indices
    query, key, value, log_decay, beta = (x.index_select(0, tokens)[None] for x in inputs)
    output, final = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(
        query,
        key,
        value,
        g=log_decay,
        beta=beta,
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=bounds,
        cu_seqlens_cpu=bounds_on_host,
    )
    return output[0], final


def _plain_convolution(inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """Add up shifted copies, in fp32. Torch's own convolution plans anew for each length, and may take TF32."""
    values, (first, *others) = inputs.float(), weight.T.contiguous().float()
    tokens = len(values) - len(others)
    output = values[:tokens] * first
    for shift, tap in enumerate(others, 1):
        output.addcmul_(values[shift : shift + tokens], tap)
    return activated(output, bias, activation).to(inputs.dtype)


def _fast_convolution(inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    kernel = importlib.import_module("causal_conv1d").causal_conv1d_fn
    return kernel(inputs[None].mT, weight, bias, activation=activation).mT.squeeze(0)[weight.shape[1] - 1 :]


@cache
def _activation(name: str) -> Any:
    return ACT2FN[name]


def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if not fast_paths.is_enabled("recurrent_kernels"):
        return "`disabled_fast_paths` names it."
    return None if has_kernels(device, dtype) else "It needs bfloat16, on a GPU."


@cache
def _delta_rule_fault(
    device: torch.device, dtype: torch.dtype, key_heads: int, key_width: int, heads: int, value_width: int
) -> str | None:
    lengths = np.array(_TRIAL_LENGTHS)
    segments, tokens = Segments(np.cumsum(lengths) - lengths, lengths, device), sum(_TRIAL_LENGTHS)
    keys, values, gates = (tokens, key_heads, key_width), (tokens, heads, value_width), (tokens, heads)
    query, key, value, decay, beta, states = _random(
        [keys, keys, values, gates, gates, (len(lengths), heads, key_width, value_width)], device
    )
    # A slow decay, so that the initial states reach the outputs and the final states.
    inputs = query.to(dtype), key.to(dtype), value.to(dtype), -0.02 * decay.abs(), beta.sigmoid().to(dtype), states

    def run(fast: bool, *tensors: Tensor) -> Sequence[Tensor]:
        return (_fast_delta_rule if fast else _plain_delta_rule)(DeltaInputs(*tensors[:-1]), segments, tensors[-1])

    return _trial_fault("flash-linear-attention", run, inputs)


@cache
def _convolution_fault(
    device: torch.device, dtype: torch.dtype, channels: int, taps: int, has_bias: bool, activation: str | None
) -> str | None:
    inputs = _random([(sum(_TRIAL_LENGTHS), channels), (channels, taps), *[(channels,)] * has_bias], device)

    def run(fast: bool, tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Sequence[Tensor]:
        return [(_fast_convolution if fast else _plain_convolution)(tokens, weight, bias, activation)]

    return _trial_fault("causal-conv1d", run, [x.to(dtype) for x in inputs])


def _trial_fault(package: str, run: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> str | None:
    """Compare a kernel's outputs and gradients with plain torch's in fp32, and return what is wrong, or None."""

    @torch.enable_grad()
    def results(fast: bool) -> list[Tensor]:
        leaves = [x.to(x.dtype if fast else torch.float32, copy=True).requires_grad_() for x in inputs]
        outputs = [x.float() for x in run(fast, *leaves)]
        upstream = _random([x.shape for x in outputs], leaves[0].device, seed=1)
        return [x.detach().float() for x in (*outputs, *torch.autograd.grad(outputs, leaves, upstream))]

    try:
        actual = results(fast=True)
    except Exception as error:  # fall back to plain torch, whether the package is missing or does not suit this GPU
        fault = first_line(error)
    else:
        pairs = zip(actual, results(fast=False), strict=True)
        if all((value - plain).norm() <= _TRIAL_TOLERANCE * plain.norm() for value, plain in pairs):
            return None
        fault = "Its results differ from plain torch's."
    log.warning("Recurrent layers run without the kernel of %s, which is faster. %s", package, fault)
    return fault


def _random(shapes: Sequence[Sequence[int]], device: torch.device, seed: int = 0) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(*shape, generator=generator).to(device) for shape in shapes]
