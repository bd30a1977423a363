"""The memory of a worker that holds its share of a vLLM engine."""

import math
from dataclasses import dataclass, replace

from rloom.config.generating import GeneratingConfig, RolloutRole
from rloom.errors import UserError
from rloom.planning import working
from rloom.planning.duties import Duty
from rloom.planning.shape import ModelShape
from rloom.planning.state import Layout
from rloom.planning.supply import GIB, gib
from rloom.sampling.vllm_cache import cache_bytes

_PREFILL_TOKENS = 16384  # the most that vLLM takes in one pass unless it is told otherwise


class EngineCannotStart(UserError):
    """Whatever else is on its GPUs."""


@dataclass(frozen=True)
class EngineShare:
    weights: int
    kv_cache: int
    activations: int
    update: int  # the room that new weights pass through
    parked: int  # in host memory, if it sleeps


def sequence_bytes(duty: Duty, config: GeneratingConfig) -> int:
    """The least cache that vLLM starts with: that of one sequence at full length."""
    alone = {"num_generations": 1, "rollout": config.rollout.model_copy(update={"max_batch_size": 1})}
    return cache_bytes(config.model_copy(update=alone), duty.shape.config, duty.sampling[0].longest)


def sizes_its_cache(role: RolloutRole) -> bool:
    return bool(role.gpu_memory_utilization or _stated_cache(role))


def splits_into(shape: ModelShape, workers: int) -> bool:
    """Attention is split by heads. Key-value heads that are fewer than the workers are replicated."""
    heads = shape.key_value_heads
    return shape.heads % workers == 0 and (heads % workers == 0 or workers % heads == 0)


def engine_share(duty: Duty, layout: Layout, config: GeneratingConfig, gpu_memory: int | None) -> EngineShare:
    shape, width, role, step = duty.shape, layout.width, config.rollout, duty.sampling[0]
    workers = role.tensor_parallel_size
    if not splits_into(shape, workers):
        sizes = ", ".join(str(size) for size in range(1, shape.heads + 1) if splits_into(shape, size))
        raise EngineCannotStart(
            f"`rollout.tensor_parallel_size` is {workers}, which does not divide the policy's {shape.heads} attention "
            f"heads and {shape.key_value_heads} key-value heads evenly. Use one of {sizes}."
        )
    weights = math.ceil(width * shape.parameters / workers)
    cache = _stated_cache(role) or cache_bytes(config, shape.config, step.longest)
    of_an_engine = replace(step, groups=step.groups and step.groups * workers)
    activations = working.decoding_bytes(shape, of_an_engine, layout, role.batch_size, _PREFILL_TOKENS)
    if role.gpu_memory_utilization and gpu_memory and layout.cuda:
        budget, least = int(role.gpu_memory_utilization * gpu_memory), sequence_bytes(duty, config)
        if budget < weights + least:
            raise EngineCannotStart(
                f"vLLM needs {gib(weights + least)} GiB on each GPU for its weights and one sequence, and "
                f"`rollout.gpu_memory_utilization` gives it {gib(budget)}. Raise that, or the `tensor_parallel_size`."
            )
        cache = max(least, budget - weights - activations)
    if duty.shape.trainable == 0:  # nothing trains it
        return EngineShare(weights, cache, activations, update=0, parked=0)
    if getattr(config, "use_peft", False):  # only the adapter is sent, so the base has to outlast a sleep
        return EngineShare(weights, cache, activations, width * shape.trainable, parked=weights)
    return EngineShare(weights, cache, activations, width * (shape.layer + shape.largest), parked=0)


def _stated_cache(role: RolloutRole) -> int:
    return int(role.engine_kwargs.get("kv_cache_memory_bytes") or (role.kv_cache_gib or 0) * GIB)
