"""The base classes of all actors, which claim a device and join the other ranks of their role.

Torch is imported late, since the environment has to be set first, and since the coordinator imports this module too.
"""

import gc
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import psutil
import ray

from cluster.hangs import Activity, Heartbeat
from cluster.rendezvous import Host, Rendezvous, use_interface_of
from rloom import __version__, fast_paths, gpus, storage
from rloom.allocator import keep_freed_memory, limit_pinned_rounding
from rloom.errors import RunError

if TYPE_CHECKING:
    from upath import UPath

    from cluster.transfer import Channel
    from rloom.engine.ranks import Ranks

# Ranks wait for each other through a whole rollout or a model's download.
_COLLECTIVE_TIMEOUT = timedelta(hours=1)
# Not all of CUDA_*: which GPUs there are, and where the toolkit is, differs from node to node.
_FORWARDED = (
    *("HF_", "WANDB_", "MLFLOW_", "COMET_", *storage.STORE_ENVIRONMENT),
    *("PYTORCH_", "TORCH_", "TORCHINDUCTOR_", "TORCHDYNAMO_", "TRITON_", "VLLM_", "NCCL_", "CUBLAS_"),
    *("CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING", "CUDA_DEVICE_MAX_CONNECTIONS"),
)
_LIBRARIES = ("torch", "transformers", "tokenizers", "deepspeed", "peft", "trl", "numpy", "pydantic")


@dataclass(frozen=True)
class WorkerInfo:
    """Who a worker is and where it runs."""

    role: str
    rank: int
    node: str
    pid: int
    device: str

    def __str__(self) -> str:
        return f"{self.role} rank {self.rank} on node {self.node}"


@dataclass(frozen=True)
class DeviceCapabilities:
    """What a worker's device can do, and whether the GPU that it was given is unusable."""

    cuda: bool
    bfloat16: bool
    unusable_gpu: bool  # Ray gave the worker a GPU, and it runs on the CPU
    gpu_fault: str | None = None  # why, if the node really has a GPU


class Transport(StrEnum):
    """A way for a channel to reach a receiver."""

    NCCL = "NCCL"
    IPC = "CUDA IPC"
    HOST = "host memory"


def forwarded_environment() -> dict[str, str]:
    """The coordinator's environment variables that workers need too.

    They go to the workers as an argument: Ray would show a runtime environment, secrets and all, with the job.
    """
    return {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}


def library_versions() -> dict[str, str | None]:
    """The installed versions of the libraries that nodes must agree on.

    The build's tag is left out, since a head without GPUs may have a CPU build of torch.
    """
    versions: dict[str, str | None] = dict.fromkeys(_LIBRARIES)
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name).partition("+")[0]
    return versions | {"rloom": __version__}


class Worker:
    """The base class of every actor: one rank of a role, with a heartbeat. It does not import torch."""

    _heartbeat: Heartbeat | None = None

    def __init__(self, role: str, rank: int, size: int, environment: Mapping[str, str]) -> None:
        self._role, self._rank, self._size = role, rank, size
        for name, value in environment.items():  # a node's own setting knows that node better
            os.environ.setdefault(name, value)

    def __repr__(self) -> str:
        """The prefix that Ray puts before each line that the actor prints."""
        return f"{self._role} {self._rank}"

    def timed(self, method: str, *args: object, **kwargs: object) -> tuple[tuple[float, float], object]:
        """Call a method, and return its start and end times and its result.

        The times go first, so whoever has the result has them too.
        """
        start = time.time()
        result = getattr(self, method)(*args, **kwargs)
        return (start, time.time()), result

    def describe(self) -> WorkerInfo:
        return WorkerInfo(self._role, self._rank, ray.util.get_node_ip_address(), os.getpid(), self._device_name())

    def versions(self) -> dict[str, str | None]:
        return library_versions()

    def disable_fast_paths(self, paths: list[fast_paths.FastPath]) -> None:
        fast_paths.set_disabled(paths)

    def can_write_beside(self, file: "Path | UPath") -> bool:
        return storage.can_write_beside(file)

    def start_heartbeat(self, key: str, seconds: float) -> None:
        self._heartbeat = self._heartbeat or Heartbeat(key, seconds, self._made_progress)
        self._heartbeat.retime(seconds)

    def _made_progress(self) -> bool:
        """Always report progress, since users' functions have a time limit of their own."""
        return True

    def _device_name(self) -> str:
        return "cpu"


class TorchWorker(Worker):
    """A worker that runs torch on its device, in a process group with the other ranks of its role."""

    ranks: "Ranks"
    channel: "Channel"
    caches_pinned_memory: ClassVar[bool] = False  # for a worker that pins large buffers anew at every step

    def __init__(self, role: str, rank: int, size: int, environment: Mapping[str, str]) -> None:
        super().__init__(role, rank, size, environment)
        self._gpus = ray.get_gpu_ids()
        if not self._gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            keep_freed_memory()
        elif not self.caches_pinned_memory:
            limit_pinned_rounding(metadata.version("torch"))
        # Roles that share cores would otherwise spin on them while they wait for a thread that has none.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        gc.disable()  # it would take a fifth of the imports' time, and later go through their objects again and again
        import torch
        import transformers.modeling_utils

        gc.freeze()
        gc.enable()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._cuda, self._gpu_fault = _try_gpu() if self._gpus else (False, None)
        # Left to itself, DeepSpeed would pick MPS on a Mac, and obey a setting that was meant for its installation.
        os.environ["DS_ACCELERATOR"] = "cuda" if self._cuda else "cpu"
        if self._cuda:
            torch.cuda.set_device(0)  # Ray shows the actor only its own GPU
            torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and ours keep changing
        self._activity = Activity(self._cuda)

    def _made_progress(self) -> bool:
        return self._activity.made_progress()

    def capabilities(self) -> DeviceCapabilities:
        import torch

        bfloat16 = self._cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        return DeviceCapabilities(self._cuda, bfloat16, bool(self._gpus) and not self._cuda, self._gpu_fault)

    def free_gpu_memory(self) -> int | None:
        """The GPU's free bytes, including what torch has only cached. None for a worker on the CPU."""
        import torch

        if not self._cuda:
            return None
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def nccl_version(self) -> str:
        import torch

        return ".".join(map(str, torch.cuda.nccl.version()))

    def open_rendezvous(self) -> Rendezvous:
        self._host = Host(ray.util.get_node_ip_address())
        return self._host.rendezvous

    def join(self, rendezvous: Rendezvous, ranks_on_node: int, shares_gpu: bool) -> None:
        """Join the role's process group. It ends with a first collective, since NCCL connects only then."""
        import torch
        import torch.distributed as dist

        from rloom.engine.ranks import Ranks

        self._shares_gpu = shares_gpu
        # Ray would allow one thread, also to an offloaded optimizer. The roles mostly take turns, so each may use all
        # of its node's cores.
        torch.set_num_threads(max(1, _node_cores() // ranks_on_node))

        os.environ.update(RANK=str(self._rank), WORLD_SIZE=str(self._size), LOCAL_RANK="0")
        use_interface_of(ray.util.get_node_ip_address())
        store = rendezvous.store(self._size, self._host if self._rank == 0 else None, _COLLECTIVE_TIMEOUT)
        backend = "nccl" if self._cuda else "gloo"
        dist.init_process_group(
            backend, store=store, rank=self._rank, world_size=self._size, timeout=_COLLECTIVE_TIMEOUT
        )
        self.ranks = Ranks(self._rank, self._size, torch.device("cuda:0" if self._cuda else "cpu"))
        count = torch.ones(1, device=self.ranks.device)
        dist.all_reduce(count)
        assert count.item() == self._size

    def open_channel(
        self, rendezvous: Rendezvous, rank: int, size: int, transport: Transport, keep: Collection[Transport]
    ) -> str | None:
        """Open a link across roles, and make a new `channel` of it and the old links in `keep`.

        Returns why the link's trial failed, or None. The link's rank 0 must have opened the rendezvous.
        """
        from cluster import transfer
        from cluster.transfer import Channel

        links = dict(self.channel.links) if hasattr(self, "channel") else {}
        for name in [name for name in links if name not in keep]:
            transfer.close_link(links.pop(name))
        kinds: dict[Transport, Callable[..., transfer.Link]] = {
            Transport.NCCL: transfer.NcclLink,
            Transport.IPC: transfer.IpcLink,
            Transport.HOST: transfer.HostLink,
        }

        def connect() -> transfer.Link:
            store = rendezvous.store(size, self._host if rank == 0 else None, _COLLECTIVE_TIMEOUT)
            return kinds[transport](store, rank, size, self.ranks.device, _COLLECTIVE_TIMEOUT)

        try:
            links[transport] = transfer.open_link(connect, sends=rank == 0)
        except RunError as failure:
            return str(failure)
        finally:
            self.channel = Channel(links)
        return None

    @contextmanager
    def using_device(self) -> Iterator[None]:
        """Wrap work on the device: afterwards wait for the GPU, and free torch's cache if another role may need it."""
        import torch

        yield
        if self._cuda:
            torch.cuda.synchronize()
            if self._shares_gpu:
                torch.cuda.empty_cache()

    def _device_name(self) -> str:
        if not self._gpus:
            return "cpu"
        return f"cuda:{self._gpus[0]}" if self._cuda else f"cpu (logical GPU {self._gpus[0]})"


def _try_gpu() -> tuple[bool, str | None]:
    """Whether torch can use the GPU that Ray gave this worker. If not, why, unless that GPU is only a logical one."""
    import torch

    if gpus.gpus_are_hidden():  # Ray takes CUDA_VISIBLE_DEVICES=-1 for one GPU
        return False, None
    if (error := gpus.torch_cuda_error()) is None:
        return True, None
    node = gpus.probe_node()
    return False, gpus.explain_unusable_gpu(node, error) if node.has_gpu or torch.cuda.is_available() else None


def _node_cores() -> int:
    node = ray.get_runtime_context().get_node_id()
    offered = next(entry["Resources"].get("CPU", 1) for entry in ray.nodes() if entry["NodeID"] == node)
    return int(min(offered, psutil.cpu_count(logical=False) or offered))
