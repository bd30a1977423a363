"""The smallest changes that would make a job fit. Each is estimated before it is proposed."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rloom.config.generation import GeneratingConfig
from rloom.config.loading import Changes, as_flags, changed
from rloom.config.rloo import RlooConfig
from rloom.config.roles import vllm_role
from rloom.config.schema import IdlingRole, Role, TrainingConfig, WeightSettings
from rloom.errors import UserError
from rloom.planning.estimate import Estimate, Planner
from rloom.planning.footprint import weight_bytes
from rloom.planning.memory import splits_into
from rloom.planning.supply import Cluster

Lever = list[tuple[int, Changes]]  # changes that exclude each other, each with a rank for how much it slows the job

_HALVED = ("max_tokens_per_microbatch", "rollout.max_batch_size")
_FEWEST_TOKENS = 256
_GPUS_OF_A_FULL_NODE = 8
_MOST_NODES = 64
_TENSOR_PARALLEL_SIZES = (2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Proposal:
    """A change of settings, or a larger cluster, that would make a job fit."""

    kind: str
    changes: Changes
    cluster: Cluster | None = None  # set if it takes a larger cluster

    @property
    def flags(self) -> str:
        nodes = self.cluster.nodes if self.cluster else ()
        size = {"nodes": len(nodes), "gpus_per_node": nodes[0].gpus} if nodes else {}
        return as_flags(size | self.changes)


def proposals(planner: Planner, estimate: Estimate) -> list[Proposal]:
    """Propose the smallest change that fits this cluster, and then the fewest GPUs that would do.

    A change that leaves the job's result as it is goes before one that does not.
    """
    search = _Search(planner, planner.estimate(estimate.cluster))  # proposals change the config, not a chosen layout
    candidates = [search.on_this_cluster(), search.on_more_gpus()]
    return [proposal for proposal in candidates if proposal]


def explain_shortfall(planner: Planner, estimate: Estimate) -> str:
    """The message for a job that does not fit."""
    return "\n".join(["The job does not fit.", *estimate.shortfalls(), *as_advice(proposals(planner, estimate))])


def as_advice(proposed: Sequence[Proposal]) -> list[str]:
    """Format proposals as lines for the user, or say that nothing helps."""
    advice = [f"{proposal.kind}: {proposal.flags}" for proposal in proposed]
    nothing = "No setting makes it fit, nor do more GPUs of this size. It needs more memory, or a smaller model."
    return advice or [nothing]


class _Search:
    """The search for proposals for one job that does not fit."""

    def __init__(self, planner: Planner, estimate: Estimate) -> None:
        self._planner, self._estimate = planner, estimate
        # A stage that was stated and overruled would be overruled again, and say so, in every trial.
        stages = {
            f"{name}.zero_stage": role.layout.role.zero_stage
            for name, role in estimate.roles.items()
            if getattr(getattr(planner.config, name), "zero_stage", None) is not None
        }
        self._config = changed(planner.config, stages)

    def on_this_cluster(self) -> Proposal | None:
        for kind, given in self._concessions():
            if (changes := self._least(self._estimate.cluster, given, offloads=True)) is not None:
                return Proposal(kind, changes)
        return None

    def on_more_gpus(self) -> Proposal | None:
        """Propose the smallest larger cluster that fits without offloading, which more GPUs are there to avoid."""
        estimate = self._estimate
        if not estimate.gpus or (estimate.oversized_samplers and not self._split_samplers()):
            return None
        larger, best = _larger_clusters(estimate.cluster), None
        low, high, index = 0, len(larger), 0
        while low < high:  # in growing strides, since large clusters are slow to place; then by bisection
            changes = self._least(larger[index], {}, offloads=False)
            if changes is None:
                low = index + 1
            else:
                high, best = index, Proposal("With more GPUs it would fit", changes, larger[index])
            index = (low + high) // 2 if best else min(2 * low, high - 1)
        return best

    def _concessions(self) -> Iterator[tuple[str, Changes]]:
        """Yield labelled changes to what the job computes, from none to the largest."""
        config, lora = self._config, {}
        yield "The smallest change that fits", {}
        if isinstance(config, TrainingConfig) and not config.use_peft:
            lora = {"use_peft": True}
            yield "It would fit with LoRA, which changes what is trained", lora
        if isinstance(config, WeightSettings) and not config.load_in_4bit and not vllm_role(config):
            four_bits = {"load_in_4bit": True} | ({"load_in_8bit": False} if config.load_in_8bit else {})
            yield "It would fit in 4 bits, which changes the model's outputs", lora | four_bits

    def _least(self, cluster: Cluster, given: Changes, offloads: bool) -> Changes | None:
        """Return the cheapest combination of changes that fits on top of `given`, or None."""
        levers = [[(0, {}), *lever] for lever in self._levers(offloads)]
        if "load_in_4bit" not in given and (splits := self._split_samplers()):
            levers.insert(0, splits if self._estimate.oversized_samplers else [(0, {}), *splits])
        for choice in sorted(itertools.product(*levers), key=lambda choice: sum(cost for cost, _ in choice)):
            changes = given | {key: value for _, lever_changes in choice for key, value in lever_changes.items()}
            if self._fits(cluster, changes):
                return self._relaxed(cluster, changes)
        return None

    def _levers(self, offloads: bool) -> Iterator[Lever]:
        config, roles = self._config, self._estimate.roles
        sized, fitted = self._estimate.config, self._estimate.sizes  # every trial fits the latter anew
        if sized.token_budget > _FEWEST_TOKENS:
            yield [(2, {"max_tokens_per_microbatch": _FEWEST_TOKENS})]
        samples = [load.samples for role in roles.values() for load in role.workload.sampling]
        batch = sized.rollout.batch_size if isinstance(sized, GeneratingConfig) else 0
        if samples and batch > max(samples) and "rollout.max_batch_size" not in fitted:
            yield [(3, {"rollout.max_batch_size": max(samples)})]
        if getattr(sized, "gradient_checkpointing", None) is False and "gradient_checkpointing" not in fitted:
            yield [(3, {"gradient_checkpointing": True})]
        if isinstance(config, GeneratingConfig) and config.rollout.kv_cache_gib:
            yield [(3, {"rollout.kv_cache_gib": None})]
        if len(roles) > 1 and isinstance(config, GeneratingConfig) and self._estimate.gpus:
            yield [(4, {"placement": "auto" if config.placement == "colocated" else "colocated"})]
        if stated := [name for name in roles if name != "rollout" and getattr(config, name).workers]:
            yield [(4, {f"{name}.workers": None for name in stated})]
        for name, role in roles.items():
            if name not in ("rollout", vllm_role(config)):
                yield list(_layouts(name, role.layout.role, role.workload.trained, offloads and role.layout.cuda))

    def _split_samplers(self) -> Lever:
        """List tensor-parallel engines to try, for a policy whose weights take half of a sampler's GPU or more."""
        config, estimate = self._config, self._estimate
        if not isinstance(config, GeneratingConfig) or config.quantization or "policy" not in estimate.roles:
            return []
        sampler, role = estimate.roles.get("rollout", estimate.roles["policy"]), config.rollout
        if not sampler.layout.cuda or not estimate.exceeds_a_gpu(2 * sampler.memory.whole_weights):
            return []
        shape = sampler.workload.shape
        whole = weight_bytes(shape, sampler.layout.width, None)
        sizes = [
            size
            for size in _TENSOR_PARALLEL_SIZES
            if size > role.tensor_parallel_size
            and splits_into(shape, size)
            and not estimate.exceeds_a_gpu(whole // size)
        ]
        sizes = [size for size in sizes if size <= _GPUS_OF_A_FULL_NODE] or sizes[:2]  # across nodes it is slow
        name = "rollout" if isinstance(config, RlooConfig) else "policy"
        keys, count = (
            ("rollout.engine", "rollout.tensor_parallel_size", f"{name}.workers"),
            getattr(config, name).workers,
        )
        return [
            (cost, dict(zip(keys, ("vllm", size, max(size, (count or 0) // size * size)), strict=True)))
            for cost, size in enumerate(sizes, 5)
        ]

    def _relaxed(self, cluster: Cluster, changes: Changes) -> Changes:
        """Raise the sizes in `changes`, which were tried at their smallest, to the fewest halvings that fit."""
        for key in reversed(_HALVED):
            if key in changes:
                sized = self._estimate.config
                current = (
                    sized.rollout.batch_size
                    if isinstance(sized, GeneratingConfig) and "." in key
                    else sized.token_budget
                )
                sizes = _halves(current, changes[key])
                changes = next(trial for size in sizes if self._fits(cluster, trial := changes | {key: size}))
        return changes

    def _fits(self, cluster: Cluster, changes: Changes) -> bool:
        try:
            return self._planner.fits(cluster, changed(self._config, changes))
        except UserError:  # such as int8 weights at stage 3
            return False


def _layouts(name: str, role: Role, trained: bool, offloads: bool) -> Iterator[tuple[int, Changes]]:
    """Yield the ZeRO stages and offloads, with their costs, that hold less on the device than the resolved `role`."""
    options = [(2, 2, "none"), (3, 3, "none"), (10, 2, "optimizer"), (13, 3, "optimizer"), (20, 3, "all")]
    if offloads and isinstance(role, IdlingRole) and role.zero_stage == 0 and not role.offloads_when_idle:
        yield 6, {f"{name}.offload": "idle"}
    for cost, stage, offload in options if trained else [(3, 3, "none"), (10, 3, "parameters")]:
        changes: Changes = {f"{name}.zero_stage": stage} if stage != role.zero_stage else {}
        if offload not in ("none", role.offload):
            if not offloads or role.offload == "all" or (role.offloads_parameters and offload != "all"):
                continue
            changes[f"{name}.offload"] = offload
        elif role.offloads_when_idle:  # a sharded model cannot offload when idle
            changes[f"{name}.offload"] = "none"
        if changes and stage >= (role.zero_stage or 0):
            yield cost, changes


def _larger_clusters(cluster: Cluster) -> Sequence[Cluster]:
    """List larger clusters of nodes like the largest: first fuller nodes if there is only one, and then more nodes."""
    node, count = max(cluster.nodes, key=lambda node: node.gpus), len(cluster.nodes)
    fuller = [replace(node, gpus=gpus) for gpus in range(node.gpus + 1, _GPUS_OF_A_FULL_NODE + 1)] if count == 1 else []
    node, fewest = (fuller or [node])[-1], cluster.gpus // node.gpus + 1
    shapes = [(fuller_node,) for fuller_node in fuller] + [(node,) * more for more in range(fewest, _MOST_NODES + 1)]
    return [replace(cluster, nodes=nodes) for nodes in shapes]


def _halves(size: int, least: int) -> Iterator[int]:
    while (size := size // 2) > least:
        yield size
    yield least
