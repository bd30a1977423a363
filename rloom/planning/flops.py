"""The floating-point operations of a model's passes. A multiply-add counts as two."""

from rloom.planning.shape import ModelShape


def group_tokens(shape: ModelShape, prompt: float, completion: float = 0, samples: int = 1) -> float:
    """Of a prompt with its completions. Only a model that can be packed takes the prompt once."""
    return prompt * (1 if shape.packs else samples) + samples * completion


def forward_flops(shape: ModelShape, prompt: float, completion: float = 0, samples: int = 1) -> float:
    """Of one group, in a pass or as it is sampled. A text without a completion has logits at every token."""
    pairs = prompt**2 / 2 * (1 if shape.packs else samples) + samples * completion * (prompt + completion / 2)
    layers = 2 * shape.active * group_tokens(shape, prompt, completion, samples)
    attention = 4 * shape.layers * shape.attention * pairs
    return layers + attention + 2 * shape.hidden * shape.vocabulary * (samples * completion or prompt)


def training_factor(shape: ModelShape, checkpointing: bool = False) -> float:
    """A forward and backward pass over a forward pass. Frozen weights need no gradient of their own."""
    return 2 + shape.trainable / shape.parameters + checkpointing
