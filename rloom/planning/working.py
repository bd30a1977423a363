"""The memory that one worker needs only while it is at work: activations, and the sampler's cache."""

import math
from dataclasses import replace

from rloom.models.head import LOGITS_PER_CHUNK
from rloom.models.prepacked import MOST_BYTES
from rloom.planning.duties import Load
from rloom.planning.flops import group_tokens
from rloom.planning.shape import ModelShape
from rloom.planning.state import Layout

_LOGIT_COPIES = 3  # the fp32 tensors of that size that a softmax and its use have alive together
_PROMPT_STEP = 256  # on GPUs the cache rounds its longest prompt up to this, so that graphs outlast a rollout


def microbatch_tokens(shape: ModelShape, load: Load, budget: int, workers: int) -> int:
    """A sequence over the budget goes through alone, and a small step does not fill the budget."""
    tokens = max(budget, load.longest)
    return min(tokens, math.ceil(load.groups / workers) * _group_tokens(shape, load)) if load.groups else tokens


def layer_bytes(shape: ModelShape, load: Load, width: int) -> float:
    """What one layer keeps of one token for the backward pass."""
    norms = 2 * (4 + 2 * width) * shape.hidden  # each takes its input in fp32
    attention = 4 * shape.attention  # queries, keys, values and output
    if shape.packs and load.completion:  # each branch attends to a copy of its prompt's keys and values
        attention += 2 * shape.attention * load.samples * load.longest // _group_tokens(shape, load)
    return norms + width * (attention + shape.feed_forward)


def activation_bytes(shape: ModelShape, load: Load, layout: Layout, budget: int, checkpointing: bool) -> int:
    """At the height of one micro-batch, with its backward pass if the model is trained."""
    tokens, width = microbatch_tokens(shape, load, budget, layout.workers), layout.width
    layer = layer_bytes(shape, load, width)
    logits = 4 * _LOGIT_COPIES * min(LOGITS_PER_CHUNK, tokens * shape.vocabulary)
    if layout.optim is None:
        return math.ceil(tokens * layer + logits)
    kept = shape.layers * width * shape.hidden + layer if checkpointing else shape.layers * layer
    output_gradient = (4 + width) * shape.trainable_output  # its own, and at most fp32 for an embedding tied to it
    return math.ceil(tokens * (kept + layer) + logits + output_gradient)  # one more layer's worth is its gradients


def token_bytes(shape: ModelShape, width: int, workers: int = 1) -> int:
    """Of one token's keys and values, on each of the workers that hold a model between them."""
    return shape.layers * 2 * width * shape.key_value // max(1, min(workers, shape.key_value_heads))


def cache_bytes(shape: ModelShape, load: Load, layout: Layout, max_batch_size: int) -> int:
    if layout.cuda and shape.packs:
        load = replace(load, prompt=math.ceil(load.prompt / _PROMPT_STEP) * _PROMPT_STEP)
    tokens = _decoded_groups(load, layout, max_batch_size) * _group_tokens(shape, load)
    return tokens * token_bytes(shape, layout.width)


def decoding_bytes(shape: ModelShape, load: Load, layout: Layout, max_batch_size: int, budget: int) -> int:
    """The activations of the prefill, the logits of one token of each sequence, and a CPU's copy of the weights."""
    groups = _decoded_groups(load, layout, max_batch_size)
    prefilled = min(groups * load.prompt, max(budget, load.prompt)) if shape.packs else groups * load.prompt
    logits = 4 * _LOGIT_COPIES * groups * load.samples * shape.vocabulary
    prepacked = min(4 * shape.parameters, MOST_BYTES) if shape.packs and layout.width == 4 and not layout.cuda else 0
    return math.ceil(prefilled * layer_bytes(shape, Load(load.prompt), layout.width) + logits + prepacked)


def _decoded_groups(load: Load, layout: Layout, max_batch_size: int) -> int:
    groups = max(1, max_batch_size // load.samples)
    return min(groups, math.ceil(load.groups / layout.workers)) if load.groups else groups


def _group_tokens(shape: ModelShape, load: Load) -> int:
    return int(group_tokens(shape, load.prompt, load.completion, load.samples))
