"""A job on a cluster: where its workers go, what each GPU and node then holds, whether that fits, and how fast."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from rloom.config.roles import role_of, vllm_role
from rloom.config.schema import JobConfig, Role, TrainingConfig
from rloom.planning.catalogue import Catalogue
from rloom.planning.changes import Changes, changed
from rloom.planning.deployment import Deployment, Seating, Use
from rloom.planning.duties import duties_of, trained_model
from rloom.planning.memory import RolePlan
from rloom.planning.sizes import Sizer, Sizes
from rloom.planning.supply import Cluster, gib
from rloom.planning.timing import Timing
from rloom.training.preparation import following_adapter

# From the roles (the main one first), the cluster's GPU count and the `placement` setting. The library cannot import
# `cluster.placement`, so its caller brings it.
Placer = Callable[[Mapping[str, Role], int, str], Seating]


@dataclass(frozen=True)
class Estimate:
    config: JobConfig  # settled, and with `sizes`
    cluster: Cluster
    roles: dict[str, RolePlan]
    gpus: list[Use]
    hosts: list[Use]
    timing: Timing | None  # None if no GPU is used
    sizes: Changes  # the settings that were fitted to the GPUs' memory
    cramped: bool  # they had to be so small that more room would make the job much faster

    @property
    def fits(self) -> bool:
        """Memory of unknown size counts as enough."""
        return not self.excess

    @cached_property
    def excess(self) -> int:
        """The bytes that the worst GPU and the worst node lack."""
        return sum(max((use.excess for use in uses), default=0) for uses in (self.gpus, self.hosts))

    @cached_property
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
            engine = next((self.roles[name].memory for name in gpu.roles if name == vllm_role(self.config)), None)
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
        self._catalogue = Catalogue(config.trust_remote_code)
        if isinstance(config, TrainingConfig):
            config = following_adapter(config, trained_model(config, self._catalogue).spec)
        self.config = config

    def estimate(self, cluster: Cluster, variant: JobConfig | None = None, seating: Seating | None = None) -> Estimate:
        """With unset sizes fitted to the GPUs. `seating` is that of workers that have been placed already.

        Raises a `UserError` if the config is at fault or the workers cannot be placed, but not for memory.
        """
        config = variant or self.config
        deployment = self._deployment(cluster, config, seating)
        return _estimate(deployment, Sizer(config, deployment).fitted())

    def fits(self, cluster: Cluster, variant: JobConfig) -> bool:
        """The same verdict as that of `estimate`, but sooner."""
        deployment = self._deployment(cluster, variant, None)
        return _estimate(deployment, Sizes(Sizer(variant, deployment).least)).fits

    def _deployment(self, cluster: Cluster, config: JobConfig, seating: Seating | None) -> Deployment:
        duties = duties_of(config, self._catalogue, self._longest)
        if seating is None:
            asked = {name: role_of(config, name) for name in duties}
            seating = self._place(asked, cluster.gpus, getattr(config, "placement", "auto")) if asked else {}
        return Deployment(config, duties, seating, cluster, self._mean_completion)


def _estimate(deployment: Deployment, sizes: Sizes) -> Estimate:
    config = changed(deployment.config, sizes.settings)
    roles = deployment.roles(config)
    gpus, hosts = deployment.gpu_uses(roles), deployment.host_uses(roles)
    timing = deployment.timing(config, roles) if gpus else None
    return Estimate(config, deployment.cluster, roles, gpus, hosts, timing, sizes.settings, sizes.cramped)
