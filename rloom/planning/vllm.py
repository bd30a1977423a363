"""The memory of a worker that holds its share of a vLLM engine."""

import math
from dataclasses import dataclass
from typing import TypeGuard

from rloom.config.rloo import RlooConfig
from rloom.config.schema import JobConfig
from rloom.errors import UserError
from rloom.planning import working
from rloom.planning.duties import Duty
from rloom.planning.shape import ModelShape
from rloom.planning.state import Layout
from rloom.planning.supply import gib
from rloom.rloo.vllm import cache_tokens


class EngineCannotStart(UserError):
    """Whatever else is on its GPUs."""


@dataclass(frozen=True)
class EngineShare:
    weights: int
    kv_cache: int
    activations: int
    update: int  # the room that new weights pass through
    parked: int  # in host memory, if it sleeps


def uses_vllm(config: JobConfig) -> TypeGuard[RlooConfig]:
    return isinstance(config, RlooConfig) and config.rollout.engine == "vllm"


def token_bytes(shape: ModelShape, width: int, workers: int = 1) -> int:
    """Of one token's keys and values, on each of the workers that hold a model between them."""
    return shape.layers * 2 * width * shape.key_value // max(1, min(workers, shape.key_value_heads))


def splits_into(shape: ModelShape, workers: int) -> bool:
    """Attention is split by heads. Key-value heads that are fewer than the workers are replicated."""
    heads = shape.key_value_heads
    return shape.heads % workers == 0 and (heads % workers == 0 or workers % heads == 0)


def engine_share(duty: Duty, layout: Layout, config: RlooConfig, gpu_memory: int | None) -> EngineShare:
    shape, width, role, step = duty.shape, layout.width, config.rollout, duty.sampling[0]
    workers = role.tensor_parallel_size
    if not splits_into(shape, workers):
        sizes = ", ".join(str(size) for size in range(1, shape.heads + 1) if splits_into(shape, size))
        raise EngineCannotStart(
            f"`rollout.tensor_parallel_size` is {workers}, which does not divide the policy's {shape.heads} attention "
            f"heads and {shape.key_value_heads} key-value heads evenly. Use one of {sizes}."
        )
    weights = math.ceil(width * shape.parameters / workers)
    per_token = token_bytes(shape, width, workers)
    cache = per_token * cache_tokens(config, step.longest)
    activations = working.decoding_bytes(shape, step, layout, role.batch_size, config.token_budget)
    if role.gpu_memory_utilization and gpu_memory and layout.cuda:
        budget, least = int(role.gpu_memory_utilization * gpu_memory), per_token * step.longest
        if budget < weights + least:
            raise EngineCannotStart(
                f"vLLM needs {gib(weights + least)} GiB on each GPU for its weights and one sequence, and "
                f"`rollout.gpu_memory_utilization` gives it {gib(budget)}. Raise that, or the `tensor_parallel_size`."
            )
        cache = max(least, budget - weights - activations)
    if config.use_peft:  # only the adapter is sent, so the base has to outlast a sleep
        return EngineShare(weights, cache, activations, width * shape.trainable, parked=weights)
    return EngineShare(weights, cache, activations, width * (shape.layer + shape.largest), parked=0)
