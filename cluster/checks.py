"""Checks across nodes before any model loads, so that a fault is named and does not become a hang."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from cluster.failures import Disconnection
from cluster.group import CallTimeout, Pending, WorkerGroup, WorkerHandle, gather
from cluster.worker import TorchWorker, Worker, WorkerInfo, library_versions
from rloom.errors import UserError

if TYPE_CHECKING:
    from upath import UPath

Value = TypeVar("Value")


def check_versions(groups: Iterable[WorkerGroup]) -> None:
    """Check that every node of these groups has the coordinator's library versions."""
    _compare(_on_each_node(groups, lambda worker: worker.call(Worker.versions)), library_versions(), "the coordinator")


def check_own_versions(group: WorkerGroup) -> None:
    """Check the library versions of a role that has a runtime environment of its own.

    Its nodes must agree with each other, and with the coordinator only on rloom.
    """
    by_node = _on_each_node([group], lambda worker: worker.call(Worker.versions))
    first, first_versions = next(iter(by_node.items()))
    _compare(by_node, {"rloom": library_versions()["rloom"]}, "the coordinator")
    _compare(by_node, first_versions, f"the node {first.node}")


def _compare(by_node: Mapping[WorkerInfo, Any], expected: Mapping[str, str | None], owner: str) -> None:
    for info, actual in by_node.items():
        if differing := [name for name in expected if expected[name] != actual[name]]:
            listed = ", ".join(
                f"{name} {actual[name] or 'missing'} (not {expected[name] or 'missing'})" for name in differing
            )
            raise UserError(f"The node {info.node} has other libraries than {owner}: {listed}. Install the same.")


def check_gpus(group: WorkerGroup) -> None:
    """Check that torch can use the GPU of every worker that was given one.

    Call it before the ranks join: one that had fallen back to the CPU would leave the others waiting.
    """
    capabilities = dict(zip(group.infos, group.call(TorchWorker.capabilities).get(), strict=True))
    for info, rank in capabilities.items():
        if rank.gpu_fault:
            raise UserError(f"Torch cannot use the GPU of the worker {info}. {rank.gpu_fault}")
    lacking = [info for info, rank in capabilities.items() if not rank.cuda]
    if 0 < len(lacking) < len(capabilities):
        raise UserError(
            f"Ray gave the worker {lacking[0]} a GPU, but that node shows no NVIDIA GPU, as the role's others do. "
            "Give its container the GPU and the driver, or start it without `--num-gpus`."
        )


def check_shared_folder(groups: Iterable[WorkerGroup], file: "Path | UPath") -> None:
    """Check that every node sees `file`, which the coordinator has just written, and can write in its folder."""
    for info, can_write in _on_each_node(groups, lambda worker: worker.call(Worker.can_write_beside, file)).items():
        if not can_write:
            raise UserError(
                f"The worker {info} cannot see {file.parent}, or cannot write there. "
                "Set `output_dir` to a folder that all nodes share, or give that node the store's credentials."
            )


def wait_for_collective(pending: Pending[object], timeout: float = 300) -> None:
    """Wait for the workers' first collective, and name the stuck ones if it times out."""
    try:
        pending.get(timeout)
    except CallTimeout as late:
        stuck = ", ".join(str(pending.workers[index]) for index in late.indices[:8])
        raise Disconnection(
            f"The workers' first collective did not end within {timeout:g} s. Still waiting: {stuck}. Check that the "
            "nodes reach each other at any port, and NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows more.",
            pending.workers[late.indices[0]].group.role,
        ) from None


def _on_each_node(
    groups: Iterable[WorkerGroup], call: Callable[[WorkerHandle], Pending[Value]]
) -> Mapping[WorkerInfo, Value]:
    """The call's result from one worker of each node."""
    chosen = dict({info.node: (info, group[info.rank]) for group in groups for info in group.infos}.values())
    return dict(zip(chosen, gather(map(call, chosen.values())).get(), strict=True))
