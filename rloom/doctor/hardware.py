"""The doctor's checks of a node's devices and libraries, and of the speed of the links between devices."""

import ctypes
import platform
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from rloom import gpus
from rloom.doctor.results import Finding, Findings

Versions = Mapping[str, str | None]

# In GB/s. NCCL seldom gets more out of TCP, and InfiniBand, RoCE and EFA give twice as much or more.
_TCP_BANDWIDTH = 5.0
_SLOWEST_BUS = 2.0  # PCIe gives more, even through host memory
_SHOWN_LIBRARIES = ("torch", "transformers", "deepspeed")


@dataclass(frozen=True)
class NodeReport:
    """A node's devices and library versions, as inspected on that node."""

    devices: str
    has_gpu: bool
    gpu_fault: str | None  # why torch or Ray cannot use them
    versions: Versions
    builds: str  # of Python, and on a GPU node of CUDA and NCCL
    unusable_rdma: tuple[str, ...]  # InfiniBand or RoCE adapters for which NCCL lacks its library


def inspect_node(offers_gpus: bool, versions: Versions) -> NodeReport:
    """Inspect this node. Torch has to be able to use its GPUs only if the node `offers_gpus` to jobs."""
    node, builds = gpus.probe_node(), f"Python {platform.python_version()}"
    fault = gpus.unusable_gpu(node) if offers_gpus else gpus.uncounted_gpu(node)
    if offers_gpus and node.has_gpu and not fault:
        import torch

        builds += f", CUDA {torch.version.cuda}"
        if torch.distributed.is_nccl_available():
            builds += f", NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
    return NodeReport(str(node), node.has_gpu, fault, versions, builds, _unusable_rdma() if offers_gpus else ())


def check_node(report: NodeReport, offered_gpus: int, coordinator: Versions, has_peers: bool) -> Findings:
    """Yield the findings on a node's GPUs, its RDMA adapters, and its libraries against the coordinator's."""
    libraries = ", ".join(f"{name} {report.versions[name] or 'missing'}" for name in _SHOWN_LIBRARIES)
    yield Finding("passed", f"{report.devices}; {libraries}, {report.builds}")
    if report.gpu_fault:
        yield Finding("failed", f"Jobs cannot use its GPUs. {report.gpu_fault}")
    elif offered_gpus and not report.has_gpu:
        text = f"Ray offers {offered_gpus} GPUs here, but the node has none, so their workers run on the CPU."
        yield Finding("warning", text)
    if differing := [name for name in coordinator if coordinator[name] != report.versions[name]]:
        listed = ", ".join(
            f"{name} {report.versions[name] or 'missing'} (not {coordinator[name] or 'missing'})" for name in differing
        )
        yield Finding("failed", f"It has other libraries than the coordinator: {listed}. Install the same.")
    if report.unusable_rdma and has_peers:
        adapters = ", ".join(report.unusable_rdma)
        yield Finding("warning", f"NCCL cannot use {adapters} without libibverbs. Install rdma-core in the image.")


def nccl_transports(log: str) -> set[str]:
    """Read the transports, such as P2P, SHM, NET/IB and NET/Socket, from what NCCL logs with NCCL_DEBUG=INFO."""
    return set(re.findall(r" via (P2P|SHM|NET/\w+)", log))


def check_nccl_speed(bandwidth: float, nodes: int, transports: Collection[str] = ()) -> Findings:
    """Warn if the link between the GPUs of this many nodes is slow. `bandwidth` is in GB/s."""
    if "NET/Socket" in transports or (nodes > 1 and bandwidth < _TCP_BANDWIDTH):
        sign = "NCCL uses TCP" if "NET/Socket" in transports else "That looks like TCP"
        fix = (
            "If the nodes have InfiniBand or RoCE, give the containers the RDMA devices, and check NCCL_IB_HCA."
            if nodes > 1
            else "Within a node, check NCCL_P2P_DISABLE, NCCL_SHM_DISABLE and the size of /dev/shm."
        )
        yield Finding("warning", f"{bandwidth:.2g} GB/s. {sign}, which slows every update. {fix}")
    elif bandwidth < _SLOWEST_BUS:
        yield Finding("warning", f"{bandwidth:.2g} GB/s is slow for one node. `nvidia-smi topo -m` shows its links.")


def _unusable_rdma() -> tuple[str, ...]:
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return tuple(sorted(adapter.name for adapter in Path("/sys/class/infiniband").glob("*")))
    return ()
