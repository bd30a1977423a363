"""Connecting one worker group's first rank to all workers of another, each by the fastest transport that works."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.checks import wait_for_collective
from cluster.failures import Disconnection
from cluster.group import WorkerGroup
from cluster.worker import Transport, WorkerInfo


@dataclass(frozen=True)
class Transports:
    """How a channel reaches its receivers."""

    by_receiver: tuple[Transport, ...]
    fallbacks: tuple[str, ...] = ()  # sentences that say why a faster transport is not used

    def __str__(self) -> str:
        counts = Counter(self.by_receiver)
        return " and ".join(f"{name} ({count})" if len(counts) > 1 else str(name) for name, count in counts.items())


def connect_channel(sender: WorkerGroup, receivers: WorkerGroup, host_only: bool = False) -> Transports:
    """Give the sender's rank 0 and every receiver a `channel`, in the place of any that they had."""
    chosen = [Transport.HOST] * len(receivers) if host_only else possible_transports(sender.infos[0], receivers.infos)
    opened: list[Transport] = []
    fallbacks = []
    for transport in (Transport.NCCL, Transport.IPC, Transport.HOST):
        if not (ranks := [rank for rank, choice in enumerate(chosen) if choice is transport]):
            continue
        failure = _unlike_nccl(sender, receivers) if transport is Transport.NCCL else None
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
    """The fastest for each receiver, going by where it is."""
    sharing = Counter((info.node, info.device) for info in receivers)

    def fastest(info: WorkerInfo) -> Transport:
        if not (sender.device.startswith("cuda") and info.device.startswith("cuda")):
            return Transport.HOST
        if (info.node, info.device) == (sender.node, sender.device):
            return Transport.IPC
        return Transport.NCCL if sharing[info.node, info.device] == 1 else Transport.HOST

    return list(map(fastest, receivers))


def _unlike_nccl(sender: WorkerGroup, receivers: WorkerGroup) -> str | None:
    ours, *theirs = (sender.call_rank(0, "nccl_version") + receivers.call("nccl_version")).get()
    other = next((version for version in theirs if version != ours), None)
    return other and f"The {sender.role} has NCCL {ours}, and the {receivers.role} has {other}."


def _open(
    sender: WorkerGroup, receivers: WorkerGroup, ranks: Sequence[int], transport: Transport, keep: Sequence[Transport]
) -> str | None:
    """What went wrong, if the trial failed anywhere. The workers close a link when the next one does not `keep` it."""
    [rendezvous], size = sender.call_rank(0, "open_rendezvous").get(), len(ranks) + 1
    opening = sender.call_rank(0, "open_channel", rendezvous, 0, size, transport, keep)
    for number, rank in enumerate(ranks, 1):
        opening += receivers.call_rank(rank, "open_channel", rendezvous, number, size, transport, ())
    wait_for_collective(opening)
    # A failure in one worker also fails those that wait for it, so each different reason is given.
    failures = {failure: worker for worker, failure in zip(opening.workers, opening.get(), strict=True) if failure}
    reports = [f"Its trial failed in {worker}: {failure.rstrip('.')}." for failure, worker in failures.items()]
    return " ".join(reports[:3]) or None
