"""A cluster's resources as far as a plan depends on them, and the GPUs that the planner knows."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

GIB = 2**30
USABLE_SHARE = 0.95  # of a GPU; the rest is left to the allocator's fragmentation
CUDA_CONTEXT = GIB  # of each process, with NCCL's buffers: an allowance, not a measurement


@dataclass(frozen=True)
class GpuKind:
    """A model of GPU, with its maker's nominal specifications, without sparsity."""

    name: str  # its words all occur in the name that `nvidia-smi` and torch give the device
    gib: float  # of memory
    bf16_flops: float  # per second; 0 if it has no bfloat16
    fp32_flops: float
    bandwidth: float  # of its memory, in bytes per second
    link: float  # to the other GPUs of its node, in bytes per second each way

    def peak_flops(self, dtype: str) -> float:
        return (dtype == "bfloat16" and self.bf16_flops) or self.fp32_flops


GPU_KINDS = (
    GpuKind("B200", 179, 2250e12, 75e12, 7.7e12, 900e9),
    GpuKind("H200", 140, 989e12, 67e12, 4.8e12, 450e9),
    GpuKind("H200 NVL", 140, 835e12, 60e12, 4.8e12, 64e9),
    GpuKind("GH200", 95, 989e12, 67e12, 4.0e12, 450e9),
    GpuKind("H100", 79.6, 989e12, 67e12, 3.35e12, 450e9),
    GpuKind("H100 NVL", 93.5, 835e12, 60e12, 3.9e12, 64e9),
    GpuKind("H100 PCIe", 79.6, 756e12, 51e12, 2.0e12, 64e9),
    GpuKind("H800", 79.6, 989e12, 67e12, 3.35e12, 200e9),
    GpuKind("H20", 95, 148e12, 44e12, 4.0e12, 450e9),
    GpuKind("A100", 80, 312e12, 19.5e12, 2.04e12, 300e9),
    GpuKind("A100 40GB", 40, 312e12, 19.5e12, 1.56e12, 300e9),
    GpuKind("A100 PCIe", 80, 312e12, 19.5e12, 1.94e12, 32e9),
    GpuKind("A100 PCIe 40GB", 40, 312e12, 19.5e12, 1.56e12, 32e9),
    GpuKind("L40S", 45, 362e12, 91.6e12, 0.864e12, 32e9),
    GpuKind("L40", 45, 181e12, 90.5e12, 0.864e12, 32e9),
    GpuKind("L4", 22.5, 121e12, 30.3e12, 0.3e12, 32e9),
    GpuKind("A40", 45, 150e12, 37.4e12, 0.696e12, 32e9),
    GpuKind("A10", 22.5, 125e12, 31.2e12, 0.6e12, 32e9),
    GpuKind("A10G", 22.5, 70e12, 35e12, 0.6e12, 32e9),
    GpuKind("RTX A6000", 48, 155e12, 38.7e12, 0.768e12, 32e9),
    GpuKind("RTX 4090", 24, 165e12, 82.6e12, 1.008e12, 32e9),
    GpuKind("RTX 3090", 24, 71e12, 35.6e12, 0.936e12, 32e9),
    GpuKind("V100", 16, 0, 15.7e12, 0.9e12, 150e9),
    GpuKind("V100 32GB", 32, 0, 15.7e12, 0.9e12, 150e9),
    GpuKind("T4", 15, 0, 8.1e12, 0.32e12, 16e9),
)


def find_gpu(device_name: str) -> GpuKind | None:
    """Return the kind that matches most words of a name such as `NVIDIA A100-SXM4-40GB`, or None if none matches."""
    matches = [kind for kind in GPU_KINDS if _words(kind.name) <= _words(device_name)]
    return max(matches, key=lambda kind: len(_words(kind.name)), default=None)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))


DEFAULT_GPU = next(kind for kind in GPU_KINDS if kind.name == "H100")


@dataclass(frozen=True)
class Node:
    """One machine's GPU count and host memory."""

    gpus: int
    host_memory: int | None = None  # in bytes; None if it is not known, and so not checked


@dataclass(frozen=True)
class Cluster:
    """The nodes and GPUs that a job is planned for."""

    nodes: tuple[Node, ...]  # those that take workers
    gpu_memory: int | None = None  # the bytes of its smallest GPU; None if not known, and so not checked
    bfloat16: bool = True  # whether its GPUs support it
    gpu: GpuKind | None = None  # of its slowest GPU; None if it is not known, and so taken for the default

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)

    @cached_property
    def largest_node(self) -> int:
        """The GPU count of the largest node."""
        return max((node.gpus for node in self.nodes), default=0)

    @property
    def usable_gpu_memory(self) -> int | None:
        return self.gpu_memory and int(self.gpu_memory * USABLE_SHARE)

    def with_gpus(self, gpus: int) -> "Cluster":
        """Return this cluster with only its first `gpus` GPUs."""
        nodes = []
        for node in self.nodes:
            nodes.append(replace(node, gpus=min(node.gpus, gpus)))
            gpus -= nodes[-1].gpus
        return replace(self, nodes=tuple(nodes))


def gib(size: float) -> str:
    """Format a number of bytes as GiB, without the unit."""
    return f"{size / GIB:.1f}"
