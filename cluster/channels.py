"""Connecting one worker group's first rank to all workers of another, each by the fastest transport that works."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.checks import wait_for_collective
from cluster.failures import Disconnection
from cluster.group import WorkerGroup
from cluster.worker import TorchWorker, Transport, WorkerInfo


@dataclass(frozen=True)
class Transports:
    """How a channel reaches its receivers."""

    by_receiver: tuple[Transport, ...]
    fallbacks: tuple[str, ...] = ()  # sentences that say why a faster transport is not used

    def __str__(self) -> str:
        counts = Counter(self.by_receiver)
        return " and ".join(f"{name} ({count})" if len(counts) > 1 else str(name) for name, count in counts.items())


def connect_channel(sender: WorkerGroup, receivers: WorkerGroup, host_only: bool = False) -> Transports:
    """Give the sender's rank 0 and every receiver a new `channel`, replacing any that they had."""
    chosen = [Transport.HOST] * len(receivers) if host_only else possible_transports(sender.infos[0], receivers.infos)
    opened: list[Transport] = []
    fallbacks = []
    for transport in (Transport.NCCL, Transport.IPC, Transport.HOST):
        if not (ranks := [rank for rank, choice in enumerate(chosen) if choice is transport]):
            continue
        failure = _nccl_mismatch(sender, receivers) if transport is Transport.NCCL else None
        failure = failure or _open(sender, receivers, ranks, transport, opened)
        if failure is None:
            opened.append(transport)
        elif transport is Transport.HOST:
            raise Disconnection(f"The {sender.role} cannot reach the {receivers.role}. {failure}", receivers.role)
        else:
            fallbacks.append(f"{transport} is not used. {failure}")
            chosen = [Transport.HOST if choice is transport else choice for choice in chosen]
    return Transports(tuple(chosen), tuple(fallbacks))


def possible_transports(sender: WorkerInfo, receivers: Sequence[WorkerInfo]) -> list[Transport]:
    """The fastest transport for each receiver, going by its node and device."""
    sharing = Counter((info.node, info.device) for info in receivers)

    def fastest(info: WorkerInfo) -> Transport:
        if not (sender.device.startswith("cuda") and info.device.startswith("cuda")):
            return Transport.HOST
        if (info.node, info.device) == (sender.node, sender.device):
            return Transport.IPC
        return Transport.NCCL if sharing[info.node, info.device] == 1 else Transport.HOST

    return list(map(fastest, receivers))


def _nccl_mismatch(sender: WorkerGroup, receivers: WorkerGroup) -> str | None:
    sender_version, *receiver_versions = (
        sender[0].call(TorchWorker.nccl_version) + receivers.call(TorchWorker.nccl_version)
    ).get()
    other = next((version for version in receiver_versions if version != sender_version), None)
    return other and f"The {sender.role} has NCCL {sender_version}, and the {receivers.role} has {other}."


def _open(
    sender: WorkerGroup, receivers: WorkerGroup, ranks: Sequence[int], transport: Transport, keep: Sequence[Transport]
) -> str | None:
    """Open one transport's link, and return what went wrong if its trial failed in any worker.

    The workers close a link when the next one does not `keep` it.
    """
    [rendezvous], size = sender[0].call(TorchWorker.open_rendezvous).get(), len(ranks) + 1
    opening = sender[0].call(TorchWorker.open_channel, rendezvous, 0, size, transport, keep)
    for number, rank in enumerate(ranks, 1):
        opening += receivers[rank].call(TorchWorker.open_channel, rendezvous, number, size, transport, ())
    wait_for_collective(opening)
    # A failure in one worker also fails those that wait for it, so each different reason is given.
    failures = {failure: worker for worker, failure in zip(opening.workers, opening.get(), strict=True) if failure}
    reports = [f"Its trial failed in {worker}: {failure.rstrip('.')}." for failure, worker in failures.items()]
    return " ".join(reports[:3]) or None
