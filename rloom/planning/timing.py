"""The seconds of a step, by a roofline model: passes are bound by FLOPs, and decoding by memory bandwidth.

No GPU has checked the constants. They serve to rank layouts, which share most of their error.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from rloom.config.dpo import DpoConfig
from rloom.config.generation import GeneratingConfig
from rloom.config.inference import InferenceConfig
from rloom.config.rloo import RlooConfig
from rloom.config.schema import JobConfig, SupervisedConfig
from rloom.planning.footprint import weight_bytes
from rloom.planning.memory import RolePlan, overlaps_comm, uses_graphs
from rloom.planning.models import ModelShape, forward_flops, group_tokens, training_factor
from rloom.planning.supply import DEFAULT_GPU, Cluster, GpuKind
from rloom.planning.working import key_value_bytes, state_bytes
from rloom.planning.workloads import SequenceLoad

PHASES = ("sample", "reference", "reward", "train", "weight_sync")

# The shares of the nominal speeds that real kernels reach.
_FLOPS_SHARE, _BANDWIDTH_SHARE, _LINK_SHARE = 0.45, 0.7, 0.6
# In bytes per second.
_NETWORK = 50e9  # between nodes: one link of 400 Gb/s
_PCIE = 20e9  # between a GPU and pinned host memory
_THROUGH_HOST = 2e9  # weights that go through gloo, or through Ray's object store
_CPU = GpuKind("CPU", 0, 0, 2e12, 100e9, _THROUGH_HOST)
# In seconds for each layer.
_LAUNCHES = 500e-6  # Python's time to launch a forward pass
_GRAPHED, _FUSED = 120e-6, 30e-6  # a decoding step's small kernels: in the native sampler's graphs, and in vLLM
_TENSOR_PARALLEL = 30e-6  # a decoding step's two all-reduces

_STATE_PASSES, _FUSED_STATE_PASSES = (
    5,
    2,
)  # a token's reads and writes of its states: natively, and in vLLM
_WAKE_SECONDS = 1.0  # vLLM unmaps its memory and maps it again
_OPTIMIZER_BYTES = 40  # that an update reads and writes for each parameter
_GRADIENT_BYTES = 10  # likewise for each micro-batch, to add its gradient to the fp32 sum
_OVERLAP_SHARE = 0.8  # of a collective that runs beside a pass, and slows it a little
_SCORED_ROWS = 64  # by each worker of `rloom score` at a time


@dataclass(frozen=True)
class Timing:
    """The estimated time of one step, or of one batch of rows in a job that trains nothing.

    Reward functions are not counted.
    """

    phases: dict[str, float]  # seconds at work, for each of `PHASES`
    step: float  # less than their sum if they overlap
    idle: dict[str, float]  # by role, the share of the step in which it does not work
    rows: int  # the prompts or texts in it

    @property
    def per_row(self) -> float:
        return self.step / self.rows


@dataclass(frozen=True)
class _Sampling:
    seconds: float
    first: float  # until the first groups are done


class StepModel:
    """The roofline model of one step of a job whose workers are placed."""

    def __init__(
        self,
        config: JobConfig,
        roles: Mapping[str, RolePlan],
        cluster: Cluster,
        sharing: Collection[tuple[str, ...]],
        sleeps: bool,
        mean_completion: float | None = None,
    ) -> None:
        """`sharing` has each set of roles that are on one GPU.

        Completions are taken to be spread evenly up to their limit, around `mean_completion` or half of the limit.
        """
        self._config, self._roles, self._sharing, self._sleeps = config, roles, sharing, sleeps
        self._gpu, self._node_size = cluster.gpu or DEFAULT_GPU, cluster.largest_node
        self._limit = getattr(config, "max_completion_length", 0)
        self._mean = min(self._limit, mean_completion or self._limit / 2)
        self._spread = 2 * min(self._mean, self._limit - self._mean)

    def timing(self) -> Timing:
        config = self._config
        if isinstance(config, RlooConfig):
            return self._rloo(config)
        if isinstance(config, DpoConfig):
            return self._dpo(config)
        if isinstance(config, SupervisedConfig):
            return self._supervised(config)
        assert isinstance(config, InferenceConfig)
        return self._inference(config)

    def _rloo(self, config: RlooConfig) -> Timing:
        roles, policy, dedicated = self._roles, self._roles["policy"], "rollout" in self._roles
        assert policy.workload.passes is not None
        # On average a step finishes as many groups as it starts, however many it carries.
        load, sampler = replace(policy.workload.passes, groups=config.prompts_per_step), roles.get("rollout", policy)
        parts = self._parts(config, load)
        part = replace(load, groups=math.ceil(config.prompts_per_step / parts))
        share = config.prompts_per_step / (part.groups or 1)  # of such parts in the step

        sampling = self._sampling(sampler, replace(load, tokens_per_step=config.rollout.tokens_per_step))
        reference = share * self._forward(roles.get("reference", policy), part) if config.has_reference else 0
        reward = share * self._scoring(part)
        reference_on_policy = 0 if "reference" in roles else reference
        if config.updates_per_step == 1:  # a group that is split needs its log-probs first
            streamed = share * (
                self._backward(policy, part) + self._forward(policy, part) * (self._pieces(policy, load) > 1)
            )
            update = self._update(policy)
        else:
            mini_batch = replace(load, groups=math.ceil(config.prompts_per_step / config.num_mini_batches))
            streamed = share * self._forward(policy, part)
            update = config.updates_per_step * (self._backward(policy, mini_batch) + self._update(policy))
        sync = self._weight_sync(config, policy, sampler)

        reference_on_workers = reference - reference_on_policy
        scoring = (
            reference_on_workers + reward
            if self._share_gpus("reference", "reward")
            else max(reference_on_workers, reward)
        )
        scored, trained = 0.0, 0.0 if dedicated else sampling.seconds
        first = max(sampling.first, sampling.seconds / parts) if parts > 1 else sampling.seconds
        for number in range(parts):
            ready = 0 if config.max_staleness else first + (sampling.seconds - first) * number / max(1, parts - 1)
            scored = max(scored, ready) + scoring / parts
            trained = max(trained, scored) + (streamed + reference_on_policy) / parts
        if config.updates_per_step > 1 or config.stores_weights:
            step = sync + max(trained + update, sampling.seconds)
        else:  # a lone update waits for the rollout that runs ahead
            step = sync + max(trained, sampling.seconds) + update

        busy = {
            "policy": streamed + update + reference_on_policy,
            "reference": reference_on_workers,
            "reward": reward,
            "rollout": 0.0,
        }
        busy["rollout" if dedicated else "policy"] += sampling.seconds
        step = max([step, *(sync + sum(busy.get(name, 0) for name in names) for names in self._sharing)])
        busy["policy"] += sync
        busy["rollout"] += sync
        phases = dict(zip(PHASES, (sampling.seconds, reference, reward, streamed + update, sync), strict=True))
        return self._timing(phases, step, busy, config.prompts_per_step)

    def _supervised(self, config: SupervisedConfig) -> Timing:
        [(name, role)] = self._roles.items()
        assert role.workload.passes is not None
        texts = replace(role.workload.passes, groups=config.batch_size * (2 if name == "reward" else 1))
        train = self._backward(role, texts) + self._update(role)
        return self._timing({"train": train}, train, {name: train}, config.batch_size)

    def _dpo(self, config: DpoConfig) -> Timing:
        """Each row is taken for a pair at full length. A reference on GPUs of its own works one step ahead."""
        policy, reference = self._roles["policy"], self._roles.get("reference")
        assert policy.workload.passes is not None
        load, self._mean = replace(policy.workload.passes, groups=config.batch_size), policy.workload.passes.completion
        train = self._backward(policy, load) + self._update(policy)
        scoring = 0 if config.precompute_ref_log_probs else self._forward(reference or policy, load)
        overlaps = reference is not None and not self._share_gpus("policy", "reference")
        busy = {"policy": train + scoring * (reference is None), "reference": scoring}
        step = max(train, scoring) if overlaps else train + scoring
        return self._timing({"reference": scoring, "train": train}, step, busy, config.batch_size)

    def _inference(self, config: InferenceConfig) -> Timing:
        policy, main = self._roles.get("policy"), next(iter(self._roles.values()))
        load, rows = main.workload.sampling[0] if policy else main.workload.passes, _SCORED_ROWS * main.layout.workers
        assert load is not None
        if policy:
            assert isinstance(config, GeneratingConfig)
            rows = max(1, config.rollout.batch_size // load.samples) * policy.layout.workers
        rows = config.batch_size or rows
        load = replace(load, groups=min(rows, config.max_rows or rows))
        sample, reward = self._sampling(policy, load).seconds if policy else 0, self._scoring(load)
        phases, busy = {"sample": sample, "reward": reward}, {"policy": sample, "reward": reward}
        return self._timing(phases, sample + reward, busy, load.groups or rows)

    def _timing(self, phases: Mapping[str, float], step: float, busy: Mapping[str, float], rows: int) -> Timing:
        idle = {name: max(0.0, 1 - busy.get(name, 0) / step) for name in self._roles}
        return Timing({phase: float(phases.get(phase, 0)) for phase in PHASES}, step, idle, rows)

    def _parts(self, config: RlooConfig, load: SequenceLoad) -> int:
        """Return the number of parts that a step streams in."""
        if "rollout" in self._roles:
            share = math.ceil(config.prompts_per_step / self._engines(self._roles["rollout"]))
            return 1 if self._sleeps else min(config.rollout.stream_parts, share)
        frozen = {"reference", "reward"} & self._roles.keys()
        if any(self._share_gpus("policy", name) for name in frozen) or not (frozen or config.reward_funcs):
            return 1
        return config.colocated_stream_parts(self._roles["policy"].layout.workers, load.longest)

    def _sampling(self, role: RolePlan, load: SequenceLoad) -> _Sampling:
        """Time the sampling of the busiest worker or engine.

        However few sequences are left, each of their tokens reads all weights.
        """
        config, shape, layout = self._config, role.workload.shape, role.layout
        assert isinstance(config, GeneratingConfig)
        groups, samples = math.ceil((load.groups or 1) / self._engines(role)), load.samples
        mean, width, vllm = self._mean, config.rollout.tensor_parallel_size, config.rollout.engine == "vllm"
        per_key, state = key_value_bytes(shape, layout.width, width), state_bytes(shape, layout.width) / width
        turn = min(load.tokens_per_step or self._limit, self._limit)  # the most tokens that a completion draws
        longest, (pieces, prefilled) = min(self._longest_of(samples), turn), self._carrying(shape, load, turn)

        batch: float = max(samples, config.rollout.batch_size)
        if vllm:  # each sequence takes the cache that it has filled
            filled = per_key * shape.attention.cached(load.prompt / samples + mean) + state
            batch = max(1, min(config.rollout.batch_size, role.memory.kv_cache / max(1, filled)))
        # A finished sequence gives up its place, but a padded batch admits no other until all have ended.
        stay = mean / pieces if vllm or shape.packs else longest
        steps = turn + max(0, groups * samples * pieces / batch - 1) * stay
        read = per_key * self._keys_read(shape, load, shares_prompt=shape.packs and not vllm)
        read += samples * mean * state * (_FUSED_STATE_PASSES if vllm else _STATE_PASSES)

        flops, bandwidth = self._flops(role) * width, self._kind(role).bandwidth * _BANDWIDTH_SHARE
        decoded = groups * samples * mean * 2 * (shape.active + shape.hidden * shape.vocabulary)
        prefill = groups * 2 * shape.active * prefilled / flops
        decode = max(steps * role.memory.whole_weights / bandwidth, decoded / flops) + groups * read / bandwidth
        if vllm:
            decode += steps * shape.layers * (_FUSED + _TENSOR_PARALLEL * (width > 1))
        elif uses_graphs(shape, layout, config):
            decode += steps * shape.layers * _GRAPHED
        else:
            decode = max(decode, steps * shape.layers * _LAUNCHES)
        seconds = prefill + decode + (self._gather(role) if role.memory.gathered else 0)
        return _Sampling(seconds, seconds * min(1, longest / steps))

    def _carrying(self, shape: ModelShape, load: SequenceLoad, turn: int) -> tuple[float, float]:
        """Return how many steps a completion is sampled in, on average, and the tokens that its group prefills."""
        cuts = np.arange(turn, self._limit, turn)
        longer = np.clip((self._mean - cuts) / max(self._spread, 1) + 0.5, 0, 1)  # the share of completions, by cut
        prompts = 1 + (1 - (1 - longer) ** load.samples).sum()
        prefilled = prompts * group_tokens(shape, load.prompt, 0, load.samples) + load.samples * (longer @ cuts)
        return 1 + float(longer.sum()), float(prefilled)

    def _keys_read(self, shape: ModelShape, load: SequenceLoad, shares_prompt: bool) -> float:
        """Count the keys that one group reads from the cache as it is decoded, in all layers together."""
        deviation = self._spread / math.sqrt(12)
        lengths = self._mean - deviation, self._mean + deviation  # with the mean and the variance of the spread
        keys = load.samples * sum(shape.attention.pairs(load.prompt, load.prompt + length) for length in lengths) / 2
        if shares_prompt:  # it is read once a step, until the last sample ends
            spared_steps = load.samples * self._mean - self._longest_of(load.samples)
            keys -= dict(shape.attention.windows).get(None, 0) * load.prompt * spared_steps
        return keys

    def _longest_of(self, samples: int) -> float:
        return self._mean + self._spread * (samples / (samples + 1) - 0.5)

    def _scoring(self, load: SequenceLoad) -> float:
        if (role := self._roles.get("reward")) is None:
            return 0
        assert role.workload.passes is not None
        kept = role.workload.passes.longest  # the reward model may cut its inputs
        return self._forward(
            role, load if load.longest <= kept else SequenceLoad(kept, 0, 1, (load.groups or 1) * load.samples)
        )

    def _forward(self, role: RolePlan, load: SequenceLoad) -> float:
        seconds, microbatches = self._passes(role, load)
        fetch = role.memory.whole_weights / _PCIE if role.layout.role.offloads_when_idle and role.layout.cuda else 0
        return seconds + microbatches * self._gather(role) + fetch

    def _backward(self, role: RolePlan, load: SequenceLoad) -> float:
        """Time a forward and backward pass. Stages 2 and 3 reduce the whole fp32 gradient after each micro-batch."""
        seconds, microbatches = self._passes(role, load)
        shape, settings = role.workload.shape, role.layout.role
        seconds *= (factor := training_factor(shape, bool(getattr(self._config, "gradient_checkpointing", False))))
        moved = 2 * self._gather(role)
        if settings.zero_stage in (2, 3):  # an all-reduce at stage 2, which moves twice as much as a reduce-scatter
            moved += self._collective(role, 4 * shape.trainable) * (2 if settings.zero_stage == 2 else 1)
            moved += 4 * shape.trainable / role.layout.workers / _PCIE * settings.offloads_optimizer
        moved *= microbatches
        if overlaps_comm(role.layout, self._config):  # with the backward pass of its own micro-batch
            moved -= _OVERLAP_SHARE * min(moved, seconds * (factor - 1) / factor)
        return seconds + moved + microbatches * _GRADIENT_BYTES * shape.trainable / self._kind(role).bandwidth

    def _passes(self, role: RolePlan, load: SequenceLoad) -> tuple[float, int]:
        """The forward seconds and the micro-batches of the busiest rank, which all others wait for."""
        shape, groups, budget = role.workload.shape, load.groups or 1, self._config.token_budget
        pieces = self._pieces(role, load)  # each computes the prompt again
        lengths = load.prompt, self._mean if load.completion else 0, load.samples / pieces
        tokens = group_tokens(shape, *lengths)
        rank_pieces = math.ceil(groups * pieces / role.layout.workers)
        microbatches = math.ceil(rank_pieces * min(tokens / budget, 1))
        seconds = rank_pieces * forward_flops(shape, *lengths) / self._flops(role)
        weights = role.memory.whole_weights / self._kind(role).bandwidth
        return max(seconds + microbatches * weights, microbatches * shape.layers * _LAUNCHES), microbatches

    def _pieces(self, role: RolePlan, load: SequenceLoad) -> int:
        """Return the number of micro-batches that one group is spread over, as `runs_of_branches` cuts it."""
        budget, completion = self._config.token_budget, self._mean if load.completion else 0
        if role.workload.shape.packs:
            share = completion / (budget - min(load.prompt, budget // 2))
        else:
            share = (load.prompt + completion) / budget
        return max(1, math.ceil(load.samples * min(share, 1)))

    def _update(self, role: RolePlan) -> float:
        layout, trained = role.layout, role.workload.shape.trainable
        stage, shard = layout.role.zero_stage, trained / (layout.workers if layout.role.zero_stage else 1)
        seconds = _OPTIMIZER_BYTES * shard / (self._kind(role).bandwidth * _BANDWIDTH_SHARE)
        if layout.role.offloads_optimizer:
            seconds = shard * (_OPTIMIZER_BYTES / (_CPU.bandwidth * _BANDWIDTH_SHARE) + (4 + layout.width) / _PCIE)
        reduced, spread = 2 * 4 * trained * (stage in (0, 1)), layout.width * trained * (stage in (1, 2))
        return seconds + self._collective(role, reduced + spread)

    def _weight_sync(self, config: RlooConfig, policy: RolePlan, sampler: RolePlan) -> float:
        if sampler is policy:
            return 0
        size = policy.layout.width * policy.workload.shape.trainable
        counts = policy.layout.workers, sampler.layout.workers
        speed = self._link(policy, max(counts) if self._share_gpus("policy", "rollout") else sum(counts))
        if config.rollout.weight_sync == "host" or config.stores_weights or not sampler.layout.cuda:
            speed = _THROUGH_HOST
        parked = sampler.memory.whole_weights * config.use_peft
        gather = self._collective(policy, size) * (policy.layout.role.zero_stage == 3)
        return size / speed + gather + (_WAKE_SECONDS + 2 * parked / _PCIE) * self._sleeps

    def _gather(self, role: RolePlan) -> float:
        """Time one gathering of a stage-3 model's weights."""
        layout = role.layout
        if layout.role.zero_stage != 3:
            return 0
        size = weight_bytes(role.workload.shape, layout.width, role.workload.quantization)
        return self._collective(role, size) + size / layout.workers / _PCIE * layout.role.offloads_parameters

    def _collective(self, role: RolePlan, size: float) -> float:
        """Time a ring all-gather or reduce-scatter of `size` bytes."""
        workers = role.layout.workers
        return size * (workers - 1) / workers / self._link(role, workers)

    def _link(self, role: RolePlan, gpus: int) -> float:
        link = self._kind(role).link
        return _LINK_SHARE * (link if gpus <= self._node_size else min(link, _NETWORK))

    def _engines(self, role: RolePlan) -> int:
        assert isinstance(self._config, GeneratingConfig)
        return max(1, role.layout.workers // self._config.rollout.tensor_parallel_size)

    def _share_gpus(self, one: str, other: str) -> bool:
        return any(one in names and other in names for names in self._sharing)

    def _flops(self, role: RolePlan) -> float:
        return self._kind(role).peak_flops(role.layout.dtype) * _FLOPS_SHARE

    def _kind(self, role: RolePlan) -> GpuKind:
        return self._gpu if role.layout.cuda else _CPU
