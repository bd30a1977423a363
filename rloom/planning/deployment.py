"""A job whose workers have their GPUs: what each GPU and node then holds, and how long a step takes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rloom.config.rloo import RlooConfig
from rloom.config.roles import Hardware, resolve_frozen, resolve_roles, role_of, vllm_role
from rloom.config.schema import JobConfig, TrainingConfig
from rloom.planning.footprint import Layout
from rloom.planning.memory import Floor, Memory, RolePlan, memory_of, vllm_memory
from rloom.planning.supply import Cluster
from rloom.planning.timing import StepModel, Timing
from rloom.planning.workloads import Workloads

# For each role, each rank's GPU as numbered through the cluster, or None for the CPU.
RankGpus = Mapping[str, Sequence[int | None]]
Roles = dict[str, RolePlan]
# For each set of roles that are on one GPU: its peak, and the part of that which is model state.
Needs = dict[tuple[str, ...], tuple[int, int]]


@dataclass(frozen=True)
class MemoryUse:
    """The needed and the available bytes of one GPU, or of one node's host memory."""

    number: int
    roles: tuple[str, ...]
    need: int
    floor: int  # the part of the need that is model state
    supply: int | None

    @property
    def excess(self) -> int:
        return 0 if self.supply is None else max(0, self.need - self.supply)


class Deployment:
    """A job with its workers placed on a cluster.

    Its methods take `config` with any batch sizes, so that those can be tried without placing the workers again.
    """

    def __init__(
        self,
        config: JobConfig,
        workloads: Workloads,
        rank_gpus: RankGpus,
        cluster: Cluster,
        mean_completion: float | None,
    ) -> None:
        self.workloads, self.cluster, self._placement, self._mean_completion = (
            workloads,
            cluster,
            rank_gpus,
            mean_completion,
        )
        on_gpus = {name: gpus[0] is not None for name, gpus in rank_gpus.items()}
        hardware = {name: Hardware(len(rank_gpus[name]), on, on and cluster.bfloat16) for name, on in on_gpus.items()}
        self.config = config = _resolved(config, hardware)

        self.layouts = {}
        for name, role_workloads in workloads.items():
            role = role_of(config, name)
            optim = config.optim if role_workloads[0].trained and isinstance(config, TrainingConfig) else None
            self.layouts[name] = Layout(role, getattr(role, "dtype", config.dtype), on_gpus[name], optim)

        # Ray packs a job onto as few nodes as it can.
        node_of = [number for number, node in enumerate(cluster.nodes) for _ in range(node.gpus)]
        self._nodes = {name: [0 if gpu is None else node_of[gpu] for gpu in rank_gpus[name]] for name in workloads}
        self._occupants: dict[int, tuple[str, ...]] = defaultdict(tuple)
        for name in workloads:
            for gpu in rank_gpus[name]:
                if gpu is not None:
                    self._occupants[gpu] += (name,)
        self._sharing = set(self._occupants.values())
        shared = any("rollout" in names and len(names) > 1 for names in self._sharing)
        self._sleeps = isinstance(config, RlooConfig) and config.rollout.sleeps(shared, config.max_staleness)

    def roles(self, config: JobConfig) -> Roles:
        """Plan each role's memory. A role with several models is planned for the largest."""
        roles, gpu_memory = {}, self.cluster.gpu_memory
        for name, role_workloads in self.workloads.items():
            layout = self.layouts[name]
            if name == vllm_role(config):
                memories = [
                    vllm_memory(workload, layout, config, self._sleeps, gpu_memory) for workload in role_workloads
                ]
            else:
                layouts = (layout if each.trained else replace(layout, optim=None) for each in role_workloads)
                memories = [memory_of(*each, config, gpu_memory) for each in zip(role_workloads, layouts, strict=True)]
            workload, memory = max(zip(role_workloads, memories, strict=True), key=lambda pair: pair[1].peak)
            roles[name] = RolePlan(workload, layout, memory, self._placement[name], self._nodes[name])
        return roles

    def needs(self, roles: Roles) -> Needs:
        """Return the peak bytes and the model state of each set of roles that share a GPU."""
        overlap = _roles_overlap(self.config) and not self._sleeps
        return {
            names: (
                _shared_peak({name: roles[name].memory for name in names}, overlap),
                _shared_peak({name: roles[name].memory.floor for name in names}, overlap=False),
            )
            for names in self._sharing
        }

    def gpu_uses(self, roles: Roles) -> list[MemoryUse]:
        needs, available = self.needs(roles), self.cluster.usable_gpu_memory
        return [MemoryUse(gpu, names, *needs[names], available) for gpu, names in sorted(self._occupants.items())]

    def host_uses(self, roles: Roles) -> list[MemoryUse]:
        needs, floors = Counter[int](), Counter[int]()
        occupants: dict[int, tuple[str, ...]] = defaultdict(tuple)
        for name, role in roles.items():
            copies = role.memory.copies
            for node, workers in Counter(role.nodes).items():
                first = node == role.nodes[0]
                written = max(workers * copies.snapshot, copies.export * first)  # never both at once
                beyond_room = max(0, written + copies.kept * first - workers * copies.room)
                needs[node] += workers * role.memory.host + beyond_room
                floors[node] += workers * role.memory.floor.host
                occupants[node] += (name,)
            if copies.stored:
                needs.update(dict.fromkeys([role.nodes[0], *roles["rollout"].nodes], copies.stored))
        return [
            MemoryUse(node, occupants[node], need, floors[node], self.cluster.nodes[node].host_memory)
            for node, need in sorted(needs.items())
        ]

    def timing(self, config: JobConfig, roles: Roles) -> Timing:
        return StepModel(config, roles, self.cluster, self._sharing, self._sleeps, self._mean_completion).timing()


def _resolved(config: JobConfig, hardware: Mapping[str, Hardware]) -> JobConfig:
    return resolve_roles(config, hardware) if isinstance(config, TrainingConfig) else resolve_frozen(config, hardware)


def _roles_overlap(config: JobConfig) -> bool:
    if not isinstance(config, RlooConfig) or not config.rollout.dedicated:
        return False
    return config.rollout.stream_parts > 1 or config.max_staleness > 0


def _shared_peak(memories: Mapping[str, Memory | Floor], overlap: bool) -> int:
    """Return the peak bytes of a GPU that these roles share.

    Without overlap, the policy and the samplers each have their turns alone, and the others work together.
    """
    working = {name: memory.peak - memory.resident for name, memory in memories.items()}
    alone = [] if overlap else [working.pop(name, 0) for name in ("policy", "rollout")]
    return sum(memory.resident for memory in memories.values()) + max([*alone, sum(working.values())])
