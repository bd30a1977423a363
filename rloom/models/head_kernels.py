"""The Triton kernels of the chunked output layer. Only `head.py` imports this, and only on a GPU.

Each reads a chunk of the linear layer's fp32 output, [tokens, columns], once. The products are left to cuBLAS.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

BLOCK, WARPS = 2048, 8  # columns that a program reads at a time: eight for each thread


@triton.jit
def _logits(output, inner, outer, CAPPED: tl.constexpr):
    """Return inner * output, or with a cap outer * tanh(inner * output), and the derivative of that tanh."""
    logits, slope = output * inner, 1.0
    if CAPPED:
        tanh = 1 - 2 / (tl.exp(2 * tl.minimum(logits, 20.0, propagate_nan=tl.PropagateNan.ALL)) + 1)
        logits, slope = tanh * outer, 1 - tanh * tanh
    return logits, slope


@triton.jit(do_not_specialize=["start"])
def accumulate(
    outputs, targets, tops, masses, moments, picks, start, columns, inner, outer,
    CAPPED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Add a chunk, whose first word is `start`, to the running softmax. A program takes one token."""
    token = tl.program_id(0).to(tl.int64)
    row, target = outputs + token * columns, tl.load(targets + token) - start
    top, mass, moment = tl.load(tops + token), tl.load(masses + token), tl.load(moments + token)
    picked = tl.load(picks + token)
    for first in range(0, columns, BLOCK):
        column = first + tl.arange(0, BLOCK)
        inside = column < columns
        logits, _ = _logits(tl.load(row + column, mask=inside, other=0.0), inner, outer, CAPPED)
        picked += tl.sum(tl.where(inside & (column == target), logits, 0.0))
        logits = tl.where(inside, logits, -float("inf"))
        new_top = tl.maximum(top, tl.max(logits))
        shift, shifted = top - new_top, logits - new_top
        decay, weights = tl.exp(shift), tl.exp(shifted)
        moment = (moment + shift * mass) * decay + tl.sum(weights * tl.where(weights > 0, shifted, 0.0))
        mass = mass * decay + tl.sum(weights)
        top = new_top
    tl.store(tops + token, top)
    tl.store(masses + token, mass)
    tl.store(moments + token, moment)
    tl.store(picks + token, picked)


@triton.jit(do_not_specialize=["start"])
def gradient(
    outputs, gradients, targets, tops, masses, moments, upstreams, entropy_upstreams, start, columns, inner, outer,
    CAPPED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write the gradient of a chunk, rounded to the type of `gradients`. A program takes a block of one token's."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, places = column < columns, token * columns + column
    logits, slope = _logits(tl.load(outputs + places, mask=inside, other=0.0), inner, outer, CAPPED)
    mass, upstream = tl.load(masses + token), tl.load(upstreams + token)
    shifted = tl.where(inside, logits - tl.load(tops + token), -float("inf"))
    probabilities = tl.exp(shifted) / mass
    deviation = tl.where(probabilities > 0, shifted - tl.load(moments + token) / mass, 0.0)
    result = -probabilities * (upstream + tl.load(entropy_upstreams + token) * deviation)
    result += tl.where(column == tl.load(targets + token) - start, upstream, 0.0)
    tl.store(gradients + places, (result * slope).to(gradients.dtype.element_ty), mask=inside)
