"""The doctor's actors, and the coordinator's side of each check that they run.

Torch is imported late, since a worker has to set its environment first.
"""

from __future__ import annotations

import faulthandler
import os
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.channels import connect_channel
from cluster.group import WorkerGroup
from cluster.placement import Plan, WorkerPlacement
from cluster.worker import TorchWorker, Worker, library_versions
from rloom.doctor import hardware
from rloom.doctor.checks import Settings
from rloom.doctor.results import Case, Finding, Findings
from rloom.errors import RunError, UserError, first_line

if TYPE_CHECKING:
    from torch import Tensor

Device = Mapping[str, float]  # the resources that make it up: a GPU, a node's resource, or both

_CPUS_PER_WORKER = 0.01  # all checks fit on a node of any size
_TIMED_ALL_REDUCES = 5
_SECONDS_FOR_A_TRACEBACK = 3


def plan_on(devices: Sequence[Device], roles: Mapping[str, Sequence[int]]) -> Plan:
    """Place each role's ranks on the devices with those indices. Workers on one GPU share it evenly."""
    workers = Counter(device for ranks in roles.values() for device in ranks)
    used = sorted(workers)

    def placement_on(device: int) -> WorkerPlacement:
        share = 1000 // workers[device] / 1000 if "GPU" in devices[device] else 0
        return WorkerPlacement(used.index(device), _CPUS_PER_WORKER, share)

    bundles = [{"CPU": round(_CPUS_PER_WORKER * workers[device], 3), **devices[device]} for device in used]
    return Plan(bundles, {role: [placement_on(device) for device in ranks] for role, ranks in roles.items()})


def on_node(node: Mapping[str, Any]) -> dict[str, float]:
    """Return a resource that only this entry of `ray.nodes()` has, which pins a worker to it."""
    return {f"node:{node['NodeManagerAddress']}": 0.001}


class CheckActor(Worker):
    """An actor that runs a check. It hands over findings one by one, so that a crash loses no earlier ones."""

    def findings(self, *arguments: Any) -> Findings:
        raise NotImplementedError

    def begin(self, seconds_left: float, *arguments: Any) -> None:
        # If the check hangs, the log shows where.
        faulthandler.dump_traceback_later(max(1, seconds_left - _SECONDS_FOR_A_TRACEBACK), file=2)
        self._findings = self.findings(*arguments)

    def advance(self) -> Case | Finding | None:
        """Run the check up to its next finding. Returns None at its end."""
        try:
            return next(self._findings, None)
        except (RunError, UserError):
            raise
        except Exception as error:  # unwrapped, an error of CUDA or NCCL would be taken for a lost peer
            raise RunError(f"{type(error).__name__}: {first_line(error)}\n{traceback.format_exc().strip()}") from None


def findings_of(group: WorkerGroup, seconds_left: float, *arguments: Any) -> Findings:
    """Run a check on all ranks in lockstep. Yield the first rank's findings, or in their place any rank's failure."""
    group.call(CheckActor.begin, seconds_left, *arguments).get()
    while any(entries := group.call(CheckActor.advance).get()):
        failures = [entry for entry in entries if isinstance(entry, Finding) and entry.status == "failed"]
        yield cast(Case | Finding, (failures or entries)[0])


class ParityActor(CheckActor, TorchWorker):
    """An actor that runs one of the numerical checks in `rloom.doctor.parity`."""

    def findings(self, check: str, settings: Settings) -> Findings:
        import torch

        from rloom.doctor import parity

        torch.set_num_threads(1)  # the models are small, and other checks run beside this one
        yield from parity.findings(check, self.ranks, settings)


class AllReduceActor(TorchWorker):
    """One rank of the all-reduce check."""

    def __init__(self, role: str, rank: int, size: int, environment: Mapping[str, str]) -> None:
        self._log = Path(tempfile.gettempdir(), f"rloom-nccl-{os.urandom(8).hex()}.log")
        # A user who has turned NCCL's log on wants to read it, so it is not redirected.
        if {**environment, **os.environ}.get("NCCL_DEBUG", "").upper() not in ("INFO", "TRACE"):
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(self._log))
        super().__init__(role, rank, size, environment)

    def all_reduce(self, elements: int) -> tuple[int, float, set[str]]:
        """Return the number of wrong sums, the seconds that one all-reduce takes, and NCCL's transports."""
        import torch
        import torch.distributed as dist

        rank, size = self.ranks.rank, self.ranks.size
        pattern = (torch.arange(elements, dtype=torch.int32, device=self.ranks.device) % 251).float()  # sums are exact
        values = pattern + rank
        dist.all_reduce(values)
        wrong = int((values != size * pattern + size * (size - 1) // 2).sum())
        with self.using_device():
            dist.all_reduce(values.zero_())  # the ranks start together
        start = time.perf_counter()
        with self.using_device():
            for _ in range(_TIMED_ALL_REDUCES):
                dist.all_reduce(values)
        seconds = (time.perf_counter() - start) / _TIMED_ALL_REDUCES
        log = self._log.read_text(errors="replace") if self._log.exists() else ""
        self._log.unlink(missing_ok=True)
        return wrong, seconds, hardware.nccl_transports(log)


def all_reduce(group: WorkerGroup) -> Findings:
    """Check that an all-reduce over the group gives the right sums, and measure its bandwidth."""
    cuda, nodes = _is_on_gpus(group), len({info.node for info in group.infos})
    elements = 2**26 if cuda else 2**23
    wrong, seconds, transports = zip(*group.call(AllReduceActor.all_reduce, elements).get(), strict=True)
    for info, count in zip(group.infos, wrong, strict=True):
        if count:
            yield Finding("failed", f"{count} of {elements} sums are wrong on {info}.")
    # As nccl-tests computes it, so that it compares with a link's speed for any number of ranks.
    bandwidth = 4 * elements * 2 * (len(group) - 1) / len(group) / max(seconds) / 1e9
    used = sorted(set().union(*transports))
    backend = "NCCL" + (f" ({', '.join(used)})" if used else "") if cuda else "gloo"
    yield Finding(
        "passed", f"{bandwidth:.3g} GB/s of bus bandwidth, over {backend} among {len(group)} ranks", bandwidth
    )
    if cuda:
        yield from hardware.check_nccl_speed(bandwidth, nodes, used)


class WeightSyncActor(TorchWorker):
    """A sender or a receiver in the weight sync check."""

    def prepare(self, large: int, version: int, sends: bool) -> None:
        """Make this version's test weights, and on a receiver the zeroed buffers for them."""
        self._weights = _weights(large, version, self.ranks.device)
        with self.using_device():
            self._buffers = self._weights if sends else [tensor.clone().zero_() for tensor in self._weights]

    def transfer(self, sends: bool) -> float:
        """Send or receive the weights. Returns the seconds that it took."""
        size, start = sum(tensor.nbytes for tensor in self._buffers), time.perf_counter()
        if sends:
            self.channel.send(self._buffers, size)
        else:
            list(self.channel.receive(self._buffers, size))
        return time.perf_counter() - start

    def wrong_bytes(self) -> tuple[int, int]:
        """Count the bytes that differ from those sent, and all bytes, without relying on the channel's checksum."""
        import torch

        received, sent = (
            [tensor.view(torch.uint8) for tensor in tensors] for tensors in (self._buffers, self._weights)
        )
        # A sum over the comparison would first make 8 bytes of each.
        wrong = sum(len((a != b).nonzero()) for a, b in zip(received, sent, strict=True))
        return wrong, sum(tensor.nbytes for tensor in self._buffers)


def weight_sync(sender: WorkerGroup, receivers: WorkerGroup) -> Findings:
    """Check that weights reach the receivers intact over each transport, and measure the bandwidth."""
    cuda, nodes = _is_on_gpus(sender), len({info.node for info in (*sender.infos, *receivers.infos)})
    large = 2**29 if cuda else 2**27  # more than a bucket
    for host_only in (True, False) if cuda else (True,):
        yield Case("host") if host_only else Case("auto", {"rollout.weight_sync": "host"})
        transports = connect_channel(sender, receivers, host_only)
        for fallback in transports.fallbacks:
            yield Finding("warning", fallback)
        for version in (2 * host_only, 2 * host_only + 1):  # the first also sets the transport up, so is not timed
            (
                sender.call(WeightSyncActor.prepare, large, version, True)
                + receivers.call(WeightSyncActor.prepare, large, version, False)
            ).get()
            seconds = max(
                (sender.call(WeightSyncActor.transfer, True) + receivers.call(WeightSyncActor.transfer, False)).get()
            )
            counts = receivers.call(WeightSyncActor.wrong_bytes).get()
            for info, transport, (wrong, size) in zip(receivers.infos, transports.by_receiver, counts, strict=True):
                if wrong:
                    yield Finding("failed", f"{wrong} of {size} bytes arrived wrong, through {transport}, at {info}.")
        bandwidth = counts[0][1] / seconds / 1e9
        yield Finding("passed", f"{bandwidth:.3g} GB/s through {transports}", bandwidth)
        if set(transports.by_receiver) <= {"NCCL", "CUDA IPC"} and "NCCL" in transports.by_receiver:
            yield from hardware.check_nccl_speed(bandwidth, nodes)


def nodes(timeout: float) -> Findings:
    """Check the hardware and the libraries of each node.

    Each is probed by a plain task: a worker without a GPU would hide the GPUs, and the head may have no workers.
    """
    alive, deadline = [node for node in ray.nodes() if node["Alive"]], time.monotonic() + timeout
    gpu_counts = [int(node["Resources"].get("GPU", 0)) for node in alive]
    probe: Any = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(_inspect_node)  # its CUDA context ends with it
    calls = [
        probe.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(gpus > 0)
        for node, gpus in zip(alive, gpu_counts, strict=True)
    ]
    for node, gpus, call in zip(alive, gpu_counts, calls, strict=True):
        yield Case(node["NodeManagerAddress"])
        try:
            report = ray.get(call, timeout=max(0, deadline - time.monotonic()))
        except RayError as error:
            ray.cancel(call, force=True)
            timed_out = isinstance(error, GetTimeoutError)
            yield Finding(
                "failed", f"It did not answer in {timeout:g} s." if timed_out else f"Its probe failed.\n{error}"
            )
        else:
            yield from hardware.check_node(report, gpus, library_versions(), sum(map(bool, gpu_counts)) > 1)


def _weights(large: int, version: int, device: Any) -> list[Tensor]:
    """Make test weights whose bytes are the same on any device, and differ between versions.

    The odd sizes put tensors across the ends of buckets.
    """
    import torch

    tensors = []
    for number, words in enumerate((1, 4099, large // 4 + 1, 257, large // 16 + 3)):
        # Multiplying by an odd number that overflows gives each word of a tensor its own value.
        values = (torch.arange(words, dtype=torch.int32, device=device) + (7919 * version + number)) * 1_664_525
        tensors.append(values.view(torch.float32 if number % 2 else torch.bfloat16))
    return tensors


def _is_on_gpus(group: WorkerGroup) -> bool:
    return all(info.device.startswith("cuda") for info in group.infos)


def _inspect_node(offers_gpus: bool) -> hardware.NodeReport:
    return hardware.inspect_node(offers_gpus, library_versions())
