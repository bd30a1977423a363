"""A cluster, as far as a plan depends on it."""

from dataclasses import dataclass, replace
from functools import cached_property

from rloom.planning.gpus import GpuKind

GIB = 2**30
USABLE_SHARE = 0.95  # of a GPU; the rest is left to the allocator's fragmentation
CUDA_CONTEXT = GIB  # of each process, with NCCL's buffers: an allowance, not a measurement


@dataclass(frozen=True)
class Node:
    gpus: int
    host_memory: int | None = None  # in bytes; None if it is not known, and so not checked


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]  # those that take workers
    gpu_memory: int | None = None  # of its smallest GPU, likewise
    bfloat16: bool = True  # its GPUs have it
    gpu: GpuKind | None = None  # of its slowest GPU; None if it is not known, and so taken for the default

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)

    @cached_property
    def largest_node(self) -> int:
        """In GPUs."""
        return max((node.gpus for node in self.nodes), default=0)

    @property
    def usable_gpu_memory(self) -> int | None:
        return self.gpu_memory and int(self.gpu_memory * USABLE_SHARE)

    def with_gpus(self, gpus: int) -> "Cluster":
        """With only its first so many."""
        nodes = []
        for node in self.nodes:
            nodes.append(replace(node, gpus=min(node.gpus, gpus)))
            gpus -= nodes[-1].gpus
        return replace(self, nodes=tuple(nodes))


def gib(size: float) -> str:
    return f"{size / GIB:.1f}"
