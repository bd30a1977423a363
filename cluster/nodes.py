"""What the coordinator asks of nodes themselves, before they have workers or after those are killed."""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rloom import gpus
from rloom.errors import UserError

log = logging.getLogger("rloom.cluster")

_ANSWER_SECONDS = 10
_RUNTIME_ENV_SECONDS = 600  # what Ray allows a node for building the job's environment
_EXIT_SECONDS = 120


def on_nodes(function: Callable[..., Any], arguments: Mapping[str, tuple[Any, ...]], timeout: float) -> dict[str, Any]:
    """The function's result on each of these nodes, by Ray's id. One that is lost or late is left out."""
    here, deadline = ray.get_runtime_context().get_node_id(), time.monotonic() + timeout
    task: Any = ray.remote(num_cpus=0, max_retries=0)(function)
    calls = {
        node: task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(*given)
        for node, given in arguments.items()
        if node != here
    }
    results = {here: function(*arguments[here])} if here in arguments else {}
    for node, call in calls.items():
        try:
            results[node] = ray.get(call, timeout=max(0, deadline - time.monotonic()))
        except RayError:
            ray.cancel(call)
    return results


def check_drivers() -> None:
    """Look for GPUs that Ray has not counted because their driver does not work. Call it if a job would use GPUs.

    It is an error if the job would otherwise run on the CPU, and a warning if other nodes have GPUs.
    """
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    suspects = {node["NodeID"]: node["NodeManagerAddress"] for node in nodes if not node["Resources"].get("GPU")}
    has_gpus = len(suspects) < len(nodes)
    timeout = _ANSWER_SECONDS if has_gpus else _RUNTIME_ENV_SECONDS
    for node, fault in on_nodes(_uncounted_gpu, dict.fromkeys(suspects, ()), timeout).items():
        if fault:
            message = f"The GPU of the node {suspects[node]} cannot be used. {fault}"
            if not has_gpus:
                raise UserError(message)
            log.warning("%s", message)


def wait_for_exit(pids: Mapping[str, Collection[int]]) -> None:
    """Wait for killed processes, by node. Ray hands on a GPU at once, while its old process may still hold memory."""
    arguments = {node: (killed, _EXIT_SECONDS) for node, killed in pids.items()}
    for left in filter(None, on_nodes(_survivors, arguments, _EXIT_SECONDS + _ANSWER_SECONDS).values()):
        log.warning("The killed workers with pids %s still hold their memory after %d s.", left, _EXIT_SECONDS)


def _uncounted_gpu() -> str | None:
    return gpus.uncounted_gpu(gpus.probe_node())


def _survivors(pids: Collection[int], seconds: float) -> list[int]:
    deadline = time.monotonic() + seconds
    while (left := list(filter(_holds_memory, pids))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return left


def _holds_memory(pid: int) -> bool:
    """A process shows as a zombie once its main thread has ended, but it is the last thread that frees the GPU."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False
