"""The Triton kernels of paged attention. `paged_attention.py` explains the parts, and is the only one to import this.

A launch's shape depends on no value on the GPU, so it can be captured in a graph. Blocks without a reader end at once.
"""

# mypy: disable-error-code="no-untyped-def"

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

if TYPE_CHECKING:
    from rloom.models.attention import AttentionOptions
    from rloom.rollout.paged_attention import Pages, PageTable

_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 64  # `tl.dot` needs the former
_BLOCK_BYTES = 2**14  # of one block of queries, keys or values, so that all fit in any GPU's shared memory
_PARTS_BLOCK = 16


def attend(
    query: Tensor,
    pools: Sequence[tuple["PageTable", "Pages"]],
    parts: Tensor,
    positions: Tensor,
    scale: float | None,
    options: "AttentionOptions",
) -> Tensor:
    """Attend. The query and the result are [sequences, heads, width]."""
    sequences, heads, key_width = query.shape
    _, key_heads, _, value_width = pools[0][1][1].shape
    key_block, value_block = (max(_SMALLEST_BLOCK, triton.next_power_of_2(n)) for n in (key_width, value_width))
    fitting = _BLOCK_BYTES // (max(key_block, value_block) * query.element_size())
    block = min(max(fitting, _SMALLEST_BLOCK), _LARGEST_BLOCK)

    count = sum(table.readers.numel() for table, _ in pools)
    outputs = query.new_empty(count, heads, value_width, dtype=torch.float32)
    log_sums = query.new_empty(count, heads, dtype=torch.float32)
    query, first_part = query.contiguous(), 0
    for table, (keys, values) in pools:
        pages, readers = table.readers.shape
        queries = readers * heads // key_heads
        query_block = min(max(triton.next_power_of_2(queries), _SMALLEST_BLOCK), block)
        _attend_to_pages[pages, key_heads, triton.cdiv(queries, query_block)](
            *(query, keys, values, table.starts, table.ends, table.readers, positions, outputs, log_sums),
            *(table.readers.stride(0), readers, first_part),
            key_width**-0.5 if scale is None else float(scale),
            options.window or 0,
            float(options.softcap or 0),
            HEADS=heads,
            KEY_HEADS=key_heads,
            KEY_WIDTH=key_width,
            VALUE_WIDTH=value_width,
            PAGE=table.page_size,
            HAS_WINDOW=options.window is not None,
            HAS_SOFTCAP=options.softcap is not None,
            QUERY_BLOCK=query_block,
            COLUMN_BLOCK=min(block, table.page_size),
            KEY_BLOCK=key_block,
            VALUE_BLOCK=value_block,
            num_stages=2,
        )
        first_part += pages * readers

    merged = query.new_empty(sequences, heads, value_width)
    _merge_parts[sequences, heads](
        *(outputs, log_sums, parts, log_sums if options.sinks is None else options.sinks, merged, parts.shape[1]),
        HEADS=heads,
        VALUE_WIDTH=value_width,
        HAS_SINKS=options.sinks is not None,
        PARTS_BLOCK=_PARTS_BLOCK,
        VALUE_BLOCK=value_block,
    )
    return merged


@triton.jit(do_not_specialize=["table_stride", "most_readers", "first_part", "window"])
def _attend_to_pages(
    queries,
    keys,
    values,
    starts,
    ends,
    readers,
    positions,
    outputs,
    log_sums,
    table_stride,
    most_readers,
    first_part,
    scale,
    window,
    softcap,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    HAS_WINDOW: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
):
    """Attend to one key head of one page, with a block of its queries: each reader's heads that share that key head."""
    page, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    group: tl.constexpr = HEADS // KEY_HEADS
    numbers = tl.program_id(2) * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)
    reader, head = numbers // group, key_head * group + numbers % group
    line = tl.load(readers + page * table_stride + reader, mask=reader < most_readers, other=-1)
    if tl.max(line, axis=0) < 0:
        return
    real = line >= 0
    position = tl.load(positions + line, mask=real, other=-1).to(tl.int32)
    start = tl.load(starts + page * table_stride).to(tl.int32)
    end = tl.minimum(tl.load(ends + page * table_stride).to(tl.int32), tl.max(position, axis=0) + 1)

    key_lanes, value_lanes = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    in_key, in_value = key_lanes < KEY_WIDTH, value_lanes < VALUE_WIDTH
    query = tl.load(queries + (line * HEADS + head)[:, None] * KEY_WIDTH + key_lanes, real[:, None] & in_key, other=0.0)

    # A running softmax. Its maximum starts finite, so a reader that sees nothing of this page gets no NaN.
    highest = tl.full([QUERY_BLOCK], -1e30, tl.float32)
    total = tl.zeros([QUERY_BLOCK], tl.float32)
    output = tl.zeros([QUERY_BLOCK, VALUE_BLOCK], tl.float32)
    for first_column in range(0, PAGE, COLUMN_BLOCK):
        columns = first_column + tl.arange(0, COLUMN_BLOCK)
        tokens, filled = ((page * KEY_HEADS + key_head) * PAGE + columns)[:, None], start + columns < end
        key = tl.load(keys + tokens * KEY_WIDTH + key_lanes, mask=filled[:, None] & in_key, other=0.0)
        value = tl.load(values + tokens * VALUE_WIDTH + value_lanes, mask=filled[:, None] & in_value, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if HAS_SOFTCAP:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        distance = position[:, None] - (start + columns)[None, :]
        seen = filled[None, :] & (distance >= 0)
        if HAS_WINDOW:
            seen = seen & (distance < window)
        scores = tl.where(seen, scores, float("-inf"))
        raised = tl.maximum(highest, tl.max(scores, axis=1))
        weights, decay = tl.exp(scores - raised[:, None]), tl.exp(highest - raised)
        output = output * decay[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        total, highest = total * decay + tl.sum(weights, axis=1), raised

    total = tl.where(total == 0, 1.0, total)
    result = (first_part + page * most_readers + reader) * HEADS + head
    tl.store(outputs + result[:, None] * VALUE_WIDTH + value_lanes, output / total[:, None], real[:, None] & in_value)
    tl.store(log_sums + result, highest + tl.log(total), mask=real)


@triton.jit(do_not_specialize=["most_parts"])
def _merge_parts(
    outputs,
    log_sums,
    parts,
    sinks,
    merged,
    most_parts,
    HEADS: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    PARTS_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
):
    """Merge the parts of one head of one sequence."""
    line, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lanes = tl.arange(0, VALUE_BLOCK)
    in_value = lanes < VALUE_WIDTH
    highest, total = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32)
    output = tl.zeros([VALUE_BLOCK], tl.float32)
    numbers = tl.arange(0, PARTS_BLOCK)
    part = tl.load(parts + line * most_parts + numbers, mask=numbers < most_parts, other=-1)
    while tl.max(part, axis=0) >= 0:
        real, results = part >= 0, part * HEADS + head
        log_sum = tl.load(log_sums + results, mask=real, other=float("-inf"))
        places = outputs + results[:, None] * VALUE_WIDTH + lanes[None, :]
        block = tl.load(places, mask=real[:, None] & in_value[None, :], other=0.0)
        raised = tl.maximum(highest, tl.max(log_sum, axis=0))
        weights, decay = tl.exp(log_sum - raised), tl.exp(highest - raised)
        output = output * decay + tl.sum(weights[:, None] * block, axis=0)
        total, highest = total * decay + tl.sum(weights, axis=0), raised
        numbers += PARTS_BLOCK
        part = tl.load(parts + line * most_parts + numbers, mask=numbers < most_parts, other=-1)
    if HAS_SINKS:
        total += tl.exp(tl.load(sinks + head).to(tl.float32) - highest)
    output = (output / total).to(merged.dtype.element_ty)
    tl.store(merged + (line * HEADS + head) * VALUE_WIDTH + lanes, output, mask=in_value)
