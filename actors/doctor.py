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
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.channels import connect_channel
from cluster.group import WorkerGroup
from cluster.placement import Plan, Seat
from cluster.worker import TorchWorker, Worker, library_versions
from rloom.doctor import hardware
from rloom.doctor.checks import Settings
from rloom.doctor.results import Case, Finding, Findings
from rloom.errors import RunError, UserError, first_line

if TYPE_CHECKING:
    from torch import Tensor

Device = Mapping[str, float]  # the resources that make it up: a GPU, a node's own, or both

_CPUS_PER_WORKER = 0.01  # all checks fit on a node of any size
_TIMED_ALL_REDUCES = 5
_SECONDS_FOR_A_TRACEBACK = 3


def plan_on(devices: Sequence[Device], roles: Mapping[str, Sequence[int]]) -> Plan:
    """Seats each role's ranks on the devices of those numbers. Workers on one GPU share it evenly."""
    workers = Counter(device for ranks in roles.values() for device in ranks)
    used = sorted(workers)

    def seat(device: int) -> Seat:
        share = 1000 // workers[device] / 1000 if "GPU" in devices[device] else 0
        return Seat(used.index(device), _CPUS_PER_WORKER, share)

    bundles = [{"CPU": round(_CPUS_PER_WORKER * workers[device], 3), **devices[device]} for device in used]
    return Plan(bundles, {role: [seat(device) for device in ranks] for role, ranks in roles.items()})


def on_node(node: Mapping[str, Any]) -> dict[str, float]:
    """A resource that only this one of `ray.nodes()` has."""
    return {f"node:{node['NodeManagerAddress']}": 0.001}


class CheckActor(Worker):
    """Hands over a check's findings one by one, so that a crash loses none of the earlier ones."""

    def findings(self, *arguments: Any) -> Findings:
        raise NotImplementedError

    def begin(self, seconds_left: float, *arguments: Any) -> None:
        # Should it hang, the log shows where.
        faulthandler.dump_traceback_later(max(1, seconds_left - _SECONDS_FOR_A_TRACEBACK), file=2)
        self._findings = self.findings(*arguments)

    def advance(self) -> Case | Finding | None:
        try:
            return next(self._findings, None)
        except (RunError, UserError):
            raise
        except Exception as error:  # as it is, an error of CUDA or NCCL would be taken for a lost peer
            raise RunError(f"{type(error).__name__}: {first_line(error)}\n{traceback.format_exc().strip()}") from None


def findings_of(group: WorkerGroup, seconds_left: float, *arguments: Any) -> Findings:
    """Those of the first rank, or in their place another rank's failure. The ranks go through them in step."""
    group.call("begin", seconds_left, *arguments).get()
    while any(entries := group.call("advance").get()):
        failures = [entry for entry in entries if isinstance(entry, Finding) and entry.status == "failed"]
        yield (failures or entries)[0]


class ParityActor(CheckActor, TorchWorker):
    def findings(self, check: str, settings: Settings) -> Findings:
        import torch

        from rloom.doctor import parity

        torch.set_num_threads(1)  # the models are small, and other checks run beside this one
        yield from parity.findings(check, self.ranks, settings)


class AllReduceActor(TorchWorker):
    def __init__(self, role: str, rank: int, size: int, environment: Mapping[str, str]) -> None:
        self._log = Path(tempfile.gettempdir(), f"rloom-nccl-{os.urandom(8).hex()}.log")
        if {**environment, **os.environ}.get("NCCL_DEBUG", "").upper() not in ("INFO", "TRACE"):  # else a user reads it
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(self._log))
        super().__init__(role, rank, size, environment)

    def all_reduce(self, elements: int) -> tuple[int, float, set[str]]:
        """How many of the sums were wrong, the seconds that one all-reduce takes, and NCCL's transports."""
        import torch
        import torch.distributed as dist

        rank, size = self.ranks.rank, self.ranks.size
        pattern = (torch.arange(elements, dtype=torch.int32, device=self.ranks.device) % 251).float()  # sums are exact
        values = pattern + rank
        dist.all_reduce(values)
        wrong = int((values != size * pattern + size * (size - 1) // 2).sum())
        with self.taking_turn():
            dist.all_reduce(values.zero_())  # the ranks start together
        start = time.perf_counter()
        with self.taking_turn():
            for _ in range(_TIMED_ALL_REDUCES):
                dist.all_reduce(values)
        seconds = (time.perf_counter() - start) / _TIMED_ALL_REDUCES
        log = self._log.read_text(errors="replace") if self._log.exists() else ""
        self._log.unlink(missing_ok=True)
        return wrong, seconds, hardware.nccl_transports(log)


def all_reduce(group: WorkerGroup) -> Findings:
    cuda, nodes = _is_on_gpus(group), len({info.node for info in group.infos})
    elements = 2**26 if cuda else 2**23
    wrong, seconds, transports = zip(*group.call("all_reduce", elements).get(), strict=True)
    for info, count in zip(group.infos, wrong, strict=True):
        if count:
            yield Finding("failed", f"{count} of {elements} sums are wrong on {info}.")
    # As nccl-tests reckons it, so that it compares with a link's speed for any number of ranks.
    bandwidth = 4 * elements * 2 * (len(group) - 1) / len(group) / max(seconds) / 1e9
    used = sorted(set().union(*transports))
    way = "NCCL" + (f" ({', '.join(used)})" if used else "") if cuda else "gloo"
    yield Finding("passed", f"{bandwidth:.3g} GB/s of bus bandwidth, over {way} among {len(group)} ranks", bandwidth)
    if cuda:
        yield from hardware.judge_nccl_speed(bandwidth, nodes, used)


class WeightSyncActor(TorchWorker):
    def prepare(self, large: int, version: int, sends: bool) -> None:
        self._weights = _weights(large, version, self.ranks.device)
        with self.taking_turn():
            self._own = self._weights if sends else [tensor.clone().zero_() for tensor in self._weights]

    def transfer(self, sends: bool) -> float:
        """Returns its seconds."""
        size, start = sum(tensor.nbytes for tensor in self._own), time.perf_counter()
        if sends:
            self.channel.send(self._own, size)
        else:
            list(self.channel.receive(self._own, size))
        return time.perf_counter() - start

    def wrong_bytes(self) -> tuple[int, int]:
        """The bytes that differ from those sent, and all bytes. It does not rely on the channel's own checksum."""
        import torch

        ours, sent = ([tensor.view(torch.uint8) for tensor in own] for own in (self._own, self._weights))
        # A sum over the comparison would first make 8 bytes of each.
        wrong = sum(len((a != b).nonzero()) for a, b in zip(ours, sent, strict=True))
        return wrong, sum(tensor.nbytes for tensor in self._own)


def _weights(large: int, version: int, device: Any) -> list[Tensor]:
    """The same bytes on any device, and others in each version. The odd sizes put tensors across buckets' ends."""
    import torch

    tensors = []
    for number, words in enumerate((1, 4099, large // 4 + 1, 257, large // 16 + 3)):
        # Multiplying by an odd number that overflows gives each word of a tensor its own value.
        values = (torch.arange(words, dtype=torch.int32, device=device) + (7919 * version + number)) * 1_664_525
        tensors.append(values.view(torch.float32 if number % 2 else torch.bfloat16))
    return tensors


def weight_sync(sender: WorkerGroup, receivers: WorkerGroup) -> Findings:
    cuda, nodes = _is_on_gpus(sender), len({info.node for info in (*sender.infos, *receivers.infos)})
    large = 2**29 if cuda else 2**27  # more than a bucket
    for host_only in (True, False) if cuda else (True,):
        yield Case("host") if host_only else Case("auto", {"rollout.weight_sync": "host"})
        transports = connect_channel(sender, receivers, host_only)
        for fallback in transports.fallbacks:
            yield Finding("warning", fallback)
        for version in (2 * host_only, 2 * host_only + 1):  # the first also sets the transport up, so is not timed
            (sender.call("prepare", large, version, True) + receivers.call("prepare", large, version, False)).get()
            seconds = max((sender.call("transfer", True) + receivers.call("transfer", False)).get())
            counts = receivers.call("wrong_bytes").get()
            for info, way, (wrong, size) in zip(receivers.infos, transports.by_receiver, counts, strict=True):
                if wrong:
                    yield Finding("failed", f"{wrong} of {size} bytes arrived wrong, through {way}, at {info}.")
        bandwidth = counts[0][1] / seconds / 1e9
        yield Finding("passed", f"{bandwidth:.3g} GB/s through {transports}", bandwidth)
        if set(transports.by_receiver) <= {"NCCL", "CUDA IPC"} and "NCCL" in transports.by_receiver:
            yield from hardware.judge_nccl_speed(bandwidth, nodes)


def _is_on_gpus(group: WorkerGroup) -> bool:
    return all(info.device.startswith("cuda") for info in group.infos)


def nodes(timeout: float) -> Findings:
    """Each node is asked by a plain task: a worker without a GPU would hide them, and the head may have no workers."""
    alive, deadline = [node for node in ray.nodes() if node["Alive"]], time.monotonic() + timeout
    offers = [int(node["Resources"].get("GPU", 0)) for node in alive]
    probe: Any = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(_inspect_node)  # its CUDA context ends with it
    calls = [
        probe.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(gpus > 0)
        for node, gpus in zip(alive, offers, strict=True)
    ]
    for node, gpus, call in zip(alive, offers, calls, strict=True):
        yield Case(node["NodeManagerAddress"])
        try:
            report = ray.get(call, timeout=max(0, deadline - time.monotonic()))
        except RayError as error:
            ray.cancel(call, force=True)
            late = isinstance(error, GetTimeoutError)
            yield Finding("failed", f"It did not answer in {timeout:g} s." if late else f"Its probe failed.\n{error}")
        else:
            yield from hardware.judge_node(report, gpus, library_versions(), sum(map(bool, offers)) > 1)


def _inspect_node(offers_gpus: bool) -> hardware.NodeReport:
    return hardware.inspect_node(offers_gpus, library_versions())
