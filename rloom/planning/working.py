"""The bytes of one worker's working memory: the activations of a pass, and the native sampler's caches."""

import math

from rloom.models.attention_kernels import SCORES_PER_CHUNK
from rloom.models.head import LOGITS_PER_CHUNK
from rloom.planning.footprint import Layout
from rloom.planning.models import ModelShape, group_tokens
from rloom.planning.workloads import SequenceLoad
from rloom.rollout.kv_cache import CacheSize, power_of_two
from rloom.rollout.linear_layers import MOST_BYTES

_SOFTMAX_COPIES = 3  # the fp32 tensors of its input's size that a softmax and its use have alive together
_STATE_COPIES = 4  # of one layer's recurrent states, as a prefill hands them from the prompts to the samples
_CPU_CHUNK, _GPU_CHUNK = 32, 64  # the tokens that the delta rule takes at a time


def microbatch_tokens(shape: ModelShape, load: SequenceLoad, budget: int, workers: int) -> int:
    """Return the tokens of the largest micro-batch.

    A sequence over the budget goes through alone, and a small step does not fill the budget. A packed prompt, however
    long, has half of the budget for its branches. A classifier's texts may share nearly all of their tokens.
    """
    tokens = max(budget, load.longest)
    if shape.packs:
        branches = load.samples * load.completion if shape.vocabulary else budget
        tokens = max(tokens, load.prompt + min(branches, budget - budget // 2))
    return min(tokens, math.ceil(load.groups / workers) * _group_tokens(shape, load)) if load.groups else tokens


def layer_bytes(shape: ModelShape, load: SequenceLoad, layout: Layout) -> list[float]:
    """Return the bytes that each layer keeps of one token for the backward pass."""
    width, norms = layout.width, shape.norms
    shared = (norms.count * norms.kept_bytes(width) + 2 * width) * shape.hidden + width * shape.feed_forward
    layers = [shared + _recurrence_bytes(shape, load, layout)] * shape.recurrent.count
    for window, count in shape.attention.windows:
        layers += [shared + _attention_bytes(shape, load, layout, window)] * count
    return layers


def activation_bytes(shape: ModelShape, load: SequenceLoad, layout: Layout, budget: int, checkpointing: bool) -> int:
    """Return the peak activation bytes of one micro-batch, with its backward pass if the model is trained."""
    tokens, width = microbatch_tokens(shape, load, budget, layout.workers), layout.width
    layers = layer_bytes(shape, load, layout)
    largest = max(layers)
    softmax = 4 * _SOFTMAX_COPIES * min(LOGITS_PER_CHUNK, tokens * shape.vocabulary)
    if shape.attention.has_soft_cap and layout.cuda:  # no fused kernel has one
        scores = shape.attention.heads * tokens * load.longest
        softmax = max(softmax, 4 * _SOFTMAX_COPIES * min(SCORES_PER_CHUNK, scores))
    if layout.optim is None:
        return math.ceil(tokens * largest + softmax)
    kept = shape.layers * width * shape.hidden + largest if checkpointing else sum(layers)
    output_gradient = (4 + width) * shape.trainable_output  # its own, and at most fp32 for an embedding tied to it
    return math.ceil(tokens * (kept + largest) + softmax + output_gradient)  # one more layer's worth is its gradients


def key_value_bytes(shape: ModelShape, width: int, workers: int = 1) -> float:
    """Return the bytes of one token's keys and values in one layer, on each of the workers that share a model."""
    return 2 * width * shape.attention.keys / max(1, min(workers, shape.attention.key_value_heads))


def state_bytes(shape: ModelShape, width: int) -> int:
    """Return the bytes of one sequence's recurrent states in all layers, with what a decoding step adds to them."""
    layers = shape.recurrent
    update = layers.heads * (1 + layers.key_width + layers.value_width)
    return layers.count * (width * layers.taps * layers.channels + 4 * (layers.state + update))


def cache_bytes(shape: ModelShape, load: SequenceLoad, layout: Layout, max_batch_size: int) -> int:
    """Return the most bytes of the native sampler's KV cache and recurrent states on one worker."""
    size = _cache_size(load, layout, max_batch_size)
    tokens = size.sequences * shape.attention.cached(load.longest)
    if shape.packs:
        tokens = sum(count * _pool_tokens(size, window) for window, count in shape.attention.windows)
    return math.ceil(tokens * key_value_bytes(shape, layout.width) + size.sequences * state_bytes(shape, layout.width))


def decoding_bytes(shape: ModelShape, load: SequenceLoad, layout: Layout, max_batch_size: int, budget: int) -> int:
    """The activations of the prefill, the logits of one token of each sequence, and a CPU's copy of the weights."""
    sequences = _cache_size(load, layout, max_batch_size).sequences
    groups, carried = math.ceil(sequences / load.samples), load.completion if load.tokens_per_step else 0
    prefilled = sequences * load.longest if carried else groups * load.prompt
    if shape.packs:  # as `PagedDecoder.admit` cuts them
        row = load.prompt + min(load.samples * carried, max(budget, load.prompt, carried))
        prefilled = min(prefilled, max(budget, row))
    prefill = prefilled * max(layer_bytes(shape, SequenceLoad(load.prompt), layout), default=0)
    states = 4 * _STATE_COPIES * sequences * shape.recurrent.state
    logits = 4 * _SOFTMAX_COPIES * sequences * shape.vocabulary
    prepacked = min(4 * shape.parameters, MOST_BYTES) if shape.packs and layout.width == 4 and not layout.cuda else 0
    return math.ceil(prefill + states + logits + prepacked)


def _attention_bytes(shape: ModelShape, load: SequenceLoad, layout: Layout, window: int | None) -> float:
    attention = shape.attention
    keys: float = attention.keys
    if layout.cuda and layout.width == 2 and shape.packs and not attention.has_soft_cap:
        # FlashAttention takes a copy of the prompt's for each branch, and under older torch for each query head.
        copies = load.samples * min(load.prompt, window or load.prompt) if load.completion else 0
        keys = attention.queries * (1 + copies / _group_tokens(shape, load))
    normed = shape.norms.kept_bytes(layout.width) * (attention.queries + attention.keys) * attention.has_norms
    return normed + 2 * layout.width * (attention.queries * (1 + attention.has_gate) + keys)


def _recurrence_bytes(shape: ModelShape, load: SequenceLoad, layout: Layout) -> float:
    """Count for plain torch. The GPU kernels keep less, but they may be missing or fail their trial."""
    layers, chunk = shape.recurrent, _GPU_CHUNK if layout.cuda else _CPU_CHUNK
    if not layers.heads:
        return (4 + 6 * layout.width) * layers.channels
    values = layers.heads * layers.value_width
    convolution, gated_norm = (8 + layout.width) * layers.channels, 3 * (4 + layout.width) * values
    vectors = 4 * values + (3 * layers.heads + 4 * layers.key_heads) * layers.key_width
    rule = vectors + (4 * layers.heads + 2 * layers.key_heads) * chunk + 2 * layers.state / chunk
    padded = group_tokens(shape, _round_up(load.prompt, chunk), _round_up(load.completion, chunk), load.samples)
    return convolution + gated_norm + 4 * rule * padded / _group_tokens(shape, load)


def _cache_size(load: SequenceLoad, layout: Layout, max_batch_size: int) -> CacheSize:
    """Return the bounds that the sampler would give its cache."""
    rows = math.ceil(load.groups / layout.workers) if load.groups else max_batch_size
    sequences = max(load.samples, min(max_batch_size, rows * load.samples))
    completion = _round_up(load.completion, min(load.tokens_per_step or 1, load.completion))
    return CacheSize.for_lengths(rows, load.samples, sequences, load.prompt, completion, static=layout.cuda)


def _pool_tokens(size: CacheSize, window: int | None) -> int:
    """Count the tokens that one layer's pages have room for. A pool may grow to the next power of two."""
    prompts, completions = (pool.within(window, size.sequences) for pool in (size.prompts, size.completions))
    held = math.ceil(size.prompts.pages / size.prompts.pages_each)  # of the longest prompts
    shared = min(prompts.pages, power_of_two(held * prompts.pages_each))
    return prompts.page * shared + completions.page * completions.pages


def _group_tokens(shape: ModelShape, load: SequenceLoad) -> int:
    return int(group_tokens(shape, load.prompt, load.completion, load.samples))


def _round_up(count: int, step: int) -> int:
    return count + -count % step
