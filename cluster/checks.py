"""What is checked across nodes before any model loads, so that a fault is named and does not become a hang."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cluster.failures import Disconnection
from cluster.group import CallTimeout, Pending, WorkerGroup
from cluster.worker import WorkerInfo, library_versions
from rloom.errors import UserError

if TYPE_CHECKING:
    from upath import UPath


def check_versions(groups: Iterable[WorkerGroup]) -> None:
    _compare(_on_each_node(groups, "versions"), library_versions(), "the coordinator")


def check_own_versions(group: WorkerGroup) -> None:
    """A role with an environment of its own must agree with itself, and with the coordinator only on rloom."""
    found = _on_each_node([group], "versions")
    first, theirs = next(iter(found.items()))
    _compare(found, {"rloom": library_versions()["rloom"]}, "the coordinator")
    _compare(found, theirs, f"the node {first.node}")


def _compare(found: Mapping[WorkerInfo, Any], ours: Mapping[str, str | None], owner: str) -> None:
    for info, theirs in found.items():
        if differing := [name for name in ours if ours[name] != theirs[name]]:
            listed = ", ".join(
                f"{name} {theirs[name] or 'missing'} (not {ours[name] or 'missing'})" for name in differing
            )
            raise UserError(f"The node {info.node} has other libraries than {owner}: {listed}. Install the same.")


def check_gpus(group: WorkerGroup) -> None:
    """Call it before the ranks join: one that had fallen back to the CPU would leave the others waiting."""
    abilities = dict(zip(group.infos, group.call("abilities").get(), strict=True))
    for info, rank in abilities.items():
        if rank.gpu_fault:
            raise UserError(f"Torch cannot use the GPU of the worker {info}. {rank.gpu_fault}")
    lacking = [info for info, rank in abilities.items() if not rank.cuda]
    if 0 < len(lacking) < len(abilities):
        raise UserError(
            f"Ray gave the worker {lacking[0]} a GPU, but that node shows no NVIDIA GPU, as the role's others do. "
            "Give its container the GPU and the driver, or start it without `--num-gpus`."
        )


def check_shared_folder(groups: Iterable[WorkerGroup], file: "Path | UPath") -> None:
    """`file` is one that the coordinator has just written."""
    for info, can_write in _on_each_node(groups, "can_write_beside", file).items():
        if not can_write:
            raise UserError(
                f"The worker {info} cannot see {file.parent}, or cannot write there. "
                "Set `output_dir` to a folder that all nodes share, or give that node the store's credentials."
            )


def wait_for_collective(pending: Pending, timeout: float = 300) -> None:
    try:
        pending.get(timeout)
    except CallTimeout as late:
        stuck = ", ".join(str(pending.workers[index]) for index in late.indices[:8])
        raise Disconnection(
            f"The workers' first collective did not end within {timeout:g} s. Still waiting: {stuck}. Check that the "
            "nodes reach each other at any port, and NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows more.",
            pending.workers[late.indices[0]].group.role,
        ) from None


def _on_each_node(groups: Iterable[WorkerGroup], method: str, *arguments: object) -> Mapping[WorkerInfo, Any]:
    chosen = {info.node: (group, info) for group in groups for info in group.infos}.values()
    calls = sum((group.call_rank(info.rank, method, *arguments) for group, info in chosen), Pending([], []))
    return dict(zip((info for _, info in chosen), calls.get(), strict=True))
