"""A job on a cluster: where its workers go, what each GPU and node then holds, and whether that fits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rloom.config.rloo import RlooConfig
from rloom.config.roles import Hardware, settle_frozen, settle_trained
from rloom.config.schema import JobConfig, Role, TrainingConfig
from rloom.config.scoring import ScoringConfig
from rloom.planning.catalogue import Catalogue
from rloom.planning.duties import Duties, duties_of, trained_model
from rloom.planning.memory import Floor, Memory, RolePlan, memory_of, vllm_memory
from rloom.planning.state import Layout
from rloom.planning.supply import Cluster, gib
from rloom.planning.timing import StepModel, Timing
from rloom.planning.vllm import uses_vllm
from rloom.training.preparation import following_adapter

# For each role, each rank's GPU as numbered through the cluster, or None for the CPU.
Seating = Mapping[str, Sequence[int | None]]
# From the roles (the main one first), the cluster's GPU count and the `placement` setting. The library cannot import
# `cluster.placement`, so its caller brings it.
Placer = Callable[[Mapping[str, Role], int, str], Seating]


@dataclass(frozen=True)
class Use:
    """Of one GPU, or of one node's host memory."""

    number: int
    roles: tuple[str, ...]
    need: int
    floor: int  # the part of the need that is model state
    supply: int | None

    @property
    def excess(self) -> int:
        return 0 if self.supply is None else max(0, self.need - self.supply)


@dataclass(frozen=True)
class Estimate:
    config: JobConfig  # settled
    cluster: Cluster
    roles: dict[str, RolePlan]
    gpus: list[Use]
    hosts: list[Use]
    timing: Timing | None  # None if no GPU is used

    @property
    def fits(self) -> bool:
        """Memory of unknown size counts as enough."""
        return not any(use.excess for use in (*self.gpus, *self.hosts))

    @property
    def holds_its_models(self) -> bool:
        """If not, no error in the rest of the estimate could save the job."""
        sizes = [(use, self.cluster.gpu_memory) for use in self.gpus] + [(use, use.supply) for use in self.hosts]
        return all(size is None or use.floor <= size for use, size in sizes)

    @property
    def oversized_samplers(self) -> dict[str, RolePlan]:
        """The roles that cannot put the weights that they sample with on a GPU."""
        return {
            name: role
            for name, role in self.roles.items()
            if role.duty.sampling and role.layout.cuda and self.exceeds_a_gpu(role.memory.whole_weights)
        }

    def shortfalls(self) -> list[str]:
        """Need and supply of the worst GPU and the worst node, if they fall short."""
        gpu, host = (max(uses, key=lambda use: use.excess, default=None) for uses in (self.gpus, self.hosts))
        lines = []
        if gpu and gpu.excess:
            engine = self.roles["rollout"].memory if uses_vllm(self.config) and "rollout" in gpu.roles else None
            cache = ", counting vLLM's cache" if engine and engine.floor.peak > engine.state.weights else ""
            lines.append(
                f"GPU {gpu.number} ({', '.join(gpu.roles)}) needs {gib(gpu.need)} GiB, "
                f"and has {gib(gpu.supply or 0)} GiB usable of {gib(self.cluster.gpu_memory or 0)}. "
                f"Model state is {gib(gpu.floor)} GiB of that need{cache}."
            )
        if host and host.excess:
            lines.append(
                f"Node {host.number} needs {gib(host.need)} GiB of host memory, and has {gib(host.supply or 0)} GiB."
            )
        if self.oversized_samplers and not uses_vllm(self.config):
            whole = max(role.memory.whole_weights for role in self.oversized_samplers.values())
            lines.append(
                f"The policy is too big to gather on one GPU: sampling needs all {gib(whole)} GiB of its weights on "
                "each, whatever the ZeRO stage or the number of GPUs. Only vLLM, in `rloom rloo`, splits them."
            )
        return lines

    def exceeds_a_gpu(self, size: int) -> bool:
        return self.cluster.usable_gpu_memory is not None and size > self.cluster.usable_gpu_memory


class Planner:
    """Estimates a job, and variants of it that have the same models."""

    def __init__(
        self, config: JobConfig, place: Placer, longest: int | None = None, mean_completion: float | None = None
    ) -> None:
        """`longest` is the data's longest sequence in tokens, with a whole completion. Unset: the config's limits.

        `mean_completion` counts only for the times. Unset: half of `max_completion_length`.
        """
        self._place, self._longest, self._mean_completion = place, longest, mean_completion
        self._catalogue = Catalogue(config.trust_remote_code)
        if isinstance(config, TrainingConfig):
            config = following_adapter(config, trained_model(config, self._catalogue).spec)
        self.config = config

    def estimate(self, cluster: Cluster, variant: JobConfig | None = None) -> Estimate:
        """Raises a `UserError` if the config is at fault or the workers cannot be placed, but not for memory."""
        config = variant or self.config
        duties = duties_of(config, self._catalogue, self._longest)
        asked = {name: role_of(config, name) for name in duties}
        seating = self._place(asked, cluster.gpus, getattr(config, "placement", "auto")) if asked else {}
        on_gpus = {name: gpus[0] is not None for name, gpus in seating.items()}
        hardware = {name: Hardware(len(seating[name]), on, on and cluster.bfloat16) for name, on in on_gpus.items()}
        config = _settled(config, duties, hardware)

        # Ray packs a job onto as few nodes as it can.
        node_of = [number for number, node in enumerate(cluster.nodes) for _ in range(node.gpus)]
        roles, sleeps = {}, _samplers_sleep(config, seating)
        for name, own in duties.items():
            role = role_of(config, name)
            optim = config.optim if own[0].trained and isinstance(config, TrainingConfig) else None
            layout = Layout(role, getattr(role, "dtype", config.dtype), on_gpus[name], optim)
            if name == "rollout" and uses_vllm(config):
                memories = [vllm_memory(duty, layout, config, sleeps, cluster.gpu_memory) for duty in own]
            else:
                memories = [memory_of(duty, layout, config) for duty in own]
            duty, memory = max(zip(own, memories, strict=True), key=lambda pair: pair[1].peak)
            nodes = [0 if gpu is None else node_of[gpu] for gpu in seating[name]]
            roles[name] = RolePlan(duty, layout, memory, seating[name], nodes)
        gpus = _gpu_uses(roles, cluster, overlap=_roles_overlap(config) and not sleeps)
        model = StepModel(config, roles, cluster, {use.roles for use in gpus}, sleeps, self._mean_completion)
        return Estimate(config, cluster, roles, gpus, _host_uses(roles, cluster), model.timing() if gpus else None)


def role_of(config: JobConfig, name: str) -> Role:
    """Dedicated samplers have no stage to choose: each holds a whole copy."""
    role = getattr(config, name)
    return Role(workers=role.workers, zero_stage=0, gpus_per_worker=role.gpus_per_worker) if name == "rollout" else role


def _settled(config: JobConfig, duties: Duties, hardware: Mapping[str, Hardware]) -> JobConfig:
    frozen = {name: own for name, own in hardware.items() if name != "rollout"}
    if isinstance(config, TrainingConfig):
        trained = next(iter(duties))
        config = settle_trained(config, trained, frozen.pop(trained))
    return settle_frozen(config, frozen) if isinstance(config, ScoringConfig) else config


def _samplers_sleep(config: JobConfig, seating: Seating) -> bool:
    if not uses_vllm(config):
        return False
    others = {gpu for name, gpus in seating.items() if name != "rollout" for gpu in gpus if gpu is not None}
    return config.rollout.sleeps(not others.isdisjoint(seating["rollout"]), config.max_staleness)


def _roles_overlap(config: JobConfig) -> bool:
    if not isinstance(config, RlooConfig) or not config.rollout.dedicated:
        return False
    return config.rollout.stream_parts > 1 or config.max_staleness > 0


def _gpu_uses(roles: Mapping[str, RolePlan], cluster: Cluster, overlap: bool) -> list[Use]:
    occupants: dict[int, tuple[str, ...]] = defaultdict(tuple)
    for name, role in roles.items():
        for gpu in role.gpus:
            if gpu is not None:
                occupants[gpu] += (name,)
    needs = {
        names: (
            _shared_peak({name: roles[name].memory for name in names}, overlap),
            _shared_peak({name: roles[name].memory.floor for name in names}, overlap=False),
        )
        for names in set(occupants.values())
    }
    supply = cluster.usable_gpu_memory
    return [Use(gpu, names, *needs[names], supply) for gpu, names in sorted(occupants.items())]


def _shared_peak(memories: Mapping[str, Memory | Floor], overlap: bool) -> int:
    """Without overlap, the policy and the samplers each have their turns alone, and the others work together."""
    working = {name: memory.peak - memory.resident for name, memory in memories.items()}
    alone = [] if overlap else [working.pop(name, 0) for name in ("policy", "rollout")]
    return sum(memory.resident for memory in memories.values()) + max([*alone, sum(working.values())])


def _host_uses(roles: Mapping[str, RolePlan], cluster: Cluster) -> list[Use]:
    needs, floors = Counter[int](), Counter[int]()
    occupants: dict[int, tuple[str, ...]] = defaultdict(tuple)
    for name, role in roles.items():
        copies = role.memory.copies
        for node, workers in Counter(role.nodes).items():
            first = node == role.nodes[0]
            written = max(workers * copies.snapshot, copies.export * first)  # never both at once
            needs[node] += workers * role.memory.host + max(0, written + copies.kept * first - workers * copies.room)
            floors[node] += workers * role.memory.floor.host
            occupants[node] += (name,)
    return [
        Use(node, occupants[node], need, floors[node], cluster.nodes[node].host_memory)
        for node, need in sorted(needs.items())
    ]
