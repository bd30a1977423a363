"""A job on a cluster: where its workers go, what each GPU and node then holds, whether that fits, and how fast."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from rloom.config.loading import Changes, changed
from rloom.config.roles import role_of, vllm_role
from rloom.config.schema import JobConfig, Role, TrainingConfig
from rloom.models.spec import with_adapter_settings
from rloom.planning.deployment import Deployment, MemoryUse, RankGpus
from rloom.planning.memory import RolePlan
from rloom.planning.models import ModelCatalog
from rloom.planning.sizes import Sizer, Sizes
from rloom.planning.supply import Cluster, gib
from rloom.planning.timing import Timing
from rloom.planning.workloads import trained_model, workloads_of

# Places the workers, given the roles (the main one first), the cluster's GPU count and the `placement` setting.
# The library cannot import `cluster.placement`, so its caller passes this function in.
Placer = Callable[[Mapping[str, Role], int, str], RankGpus]


@dataclass(frozen=True)
class Estimate:
    """The estimated memory and step time of one job on one cluster."""

    config: JobConfig  # resolved, and with `sizes` applied
    cluster: Cluster
    roles: dict[str, RolePlan]
    gpus: list[MemoryUse]
    hosts: list[MemoryUse]
    timing: Timing | None  # None if no GPU is used
    sizes: Changes  # the settings that were fitted to the GPUs' memory
    memory_bound: bool  # they had to be so small that more room would make the job much faster

    @property
    def fits(self) -> bool:
        """Whether every GPU and node has enough memory. Memory of unknown size counts as enough."""
        return not self.excess

    @cached_property
    def excess(self) -> int:
        """The bytes that the worst GPU and the worst node lack."""
        return sum(max((use.excess for use in uses), default=0) for uses in (self.gpus, self.hosts))

    @cached_property
    def model_state_fits(self) -> bool:
        """Whether model state alone fits. If not, no error in the rest of the estimate could save the job."""
        sizes = [(use, self.cluster.gpu_memory) for use in self.gpus] + [(use, use.supply) for use in self.hosts]
        return all(size is None or use.floor <= size for use, size in sizes)

    @property
    def oversized_samplers(self) -> dict[str, RolePlan]:
        """The roles that cannot put the weights that they sample with on a GPU."""
        return {
            name: role
            for name, role in self.roles.items()
            if role.workload.sampling and role.layout.cuda and self.exceeds_a_gpu(role.memory.whole_weights)
        }

    def shortfalls(self) -> list[str]:
        """Describe the needed and the available memory of the worst GPU and the worst node, if they fall short."""
        gpu, host = (max(uses, key=lambda use: use.excess, default=None) for uses in (self.gpus, self.hosts))
        lines = []
        if gpu and gpu.excess:
            engine = next((self.roles[name].memory for name in gpu.roles if name == vllm_role(self.config)), None)
            cache = ", counting vLLM's cache" if engine and engine.floor.peak > engine.state.weights else ""
            lines.append(
                f"GPU {gpu.number} ({', '.join(gpu.roles)}) needs {gib(gpu.need)} GiB, "
                f"and has {gib(gpu.supply or 0)} GiB usable of {gib(self.cluster.gpu_memory or 0)}."
                + (f" Model state is {gib(gpu.floor)} GiB of that need{cache}." if gpu.floor else "")
            )
        if host and host.excess:
            lines.append(
                f"Node {host.number} needs {gib(host.need)} GiB of host memory, and has {gib(host.supply or 0)} GiB."
            )
        if self.oversized_samplers and not vllm_role(self.config):
            whole = max(role.memory.whole_weights for role in self.oversized_samplers.values())
            lines.append(
                f"The policy is too big to gather on one GPU: sampling needs all {gib(whole)} GiB of its weights on "
                "each, whatever the ZeRO stage or the number of GPUs. Only vLLM splits them."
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
        may_pack = not {"packing", "fused_head"} & set(config.disabled_fast_paths)
        self._catalog = ModelCatalog(config.trust_remote_code, may_pack)
        if isinstance(config, TrainingConfig):
            config = with_adapter_settings(config, trained_model(config, self._catalog).spec)
        self.config = config

    def estimate(
        self, cluster: Cluster, variant: JobConfig | None = None, rank_gpus: RankGpus | None = None
    ) -> Estimate:
        """Estimate the job, or a `variant` of it, with unset sizes fitted to the GPUs.

        `rank_gpus` is the placement of workers that have been placed already. Raises a `UserError` if the config is at
        fault or the workers cannot be placed, but not for memory.
        """
        config = variant or self.config
        deployment = self._deployment(cluster, config, rank_gpus)
        return _estimate(deployment, Sizer(config, deployment).fitted())

    def fits(self, cluster: Cluster, variant: JobConfig) -> bool:
        """Return the same verdict as `estimate(...).fits`, but faster."""
        deployment = self._deployment(cluster, variant, None)
        return _estimate(deployment, Sizes(Sizer(variant, deployment).least)).fits

    def _deployment(self, cluster: Cluster, config: JobConfig, placement: RankGpus | None) -> Deployment:
        workloads = workloads_of(config, self._catalog, self._longest)
        if placement is None:
            requested = {name: role_of(config, name) for name in workloads}
            placement = self._place(requested, cluster.gpus, getattr(config, "placement", "auto")) if requested else {}
        return Deployment(config, workloads, placement, cluster, self._mean_completion)


def _estimate(deployment: Deployment, sizes: Sizes) -> Estimate:
    config = changed(deployment.config, sizes.settings)
    roles = deployment.roles(config)
    gpus, hosts = deployment.gpu_uses(roles), deployment.host_uses(roles)
    timing = deployment.timing(config, roles) if gpus else None
    return Estimate(config, deployment.cluster, roles, gpus, hosts, timing, sizes.settings, sizes.memory_bound)
