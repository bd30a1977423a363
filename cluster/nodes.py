"""What the coordinator asks of nodes: their free resources, their memories, their drivers, and killed processes."""

import logging
import math
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group_table
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster import ray_internals
from cluster.placement import Resources
from rloom import gpus
from rloom.errors import UserError
from rloom.planning.supply import Cluster, Node, find_gpu

log = logging.getLogger("rloom.cluster")

_ANSWER_SECONDS = 10
_RUNTIME_ENV_SECONDS = 600  # what Ray allows a node for building the job's environment
_EXIT_SECONDS = 120
_PROBE_SECONDS = 10
_RESOURCE_LAG_SECONDS = 2


@dataclass(frozen=True)
class Sizes:
    """One node's host memory and GPU memory in bytes, and its kind of GPU. A size is None if the node did not tell."""

    host: int | None = None
    gpu: int | None = None
    bfloat16: bool = True
    gpu_name: str = ""


@dataclass(frozen=True)
class _NodeKind:
    gpus: float
    traits: Hashable


def on_nodes(function: Callable[..., Any], arguments: Mapping[str, tuple[Any, ...]], timeout: float) -> dict[str, Any]:
    """Run the function on each of these nodes, and return its results by node id. A lost or late node is left out."""
    here, deadline = ray.get_runtime_context().get_node_id(), time.monotonic() + timeout
    task: Any = ray.remote(num_cpus=0, max_retries=0)(function)
    calls = {
        node: task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(*args)
        for node, args in arguments.items()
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


def cluster_resources() -> Resources:
    resources = ray.cluster_resources()
    return Resources(resources.get("CPU", 0), int(resources.get("GPU", 0)))


def free_resources() -> Resources:
    return Resources(ray.available_resources().get("CPU", 0), sum(free_gpus().values()))


def free_gpus() -> dict[str, int]:
    """The number of free GPUs on each node.

    Ray's count lags behind a reservation that was just made or ended, as between a pipeline's stages.
    """
    unreserved = Counter({node["NodeID"]: node["Resources"].get("GPU", 0) for node in _worker_nodes()})
    for group in placement_group_table().values() if unreserved.total() else ():
        if group["state"] == "CREATED":
            for bundle, node in group["bundles_to_node_id"].items():
                unreserved[node] -= group["bundles"][bundle].get("GPU", 0)
    deadline = time.monotonic() + _RESOURCE_LAG_SECONDS
    while True:
        available = ray_internals.available_resources_per_node()
        free = {node: min(gpus, available.get(node, {}).get("GPU", 0)) for node, gpus in unreserved.items()}
        if free == dict(unreserved) or time.monotonic() > deadline:
            return {node: max(0, int(gpus)) for node, gpus in free.items()}
        time.sleep(0.1)


def survey() -> tuple[Cluster, Cluster]:
    """The whole cluster, and the same with only its free GPUs. One node of each kind is asked for its sizes."""
    nodes, free = _worker_nodes(), free_gpus()
    here = ray.get_runtime_context().get_node_id()
    asked = {_kind(node): node["NodeID"] for node in sorted(nodes, key=lambda node: node["NodeID"] == here)}
    answers = on_nodes(sizes_here, {node: (kind.gpus > 0,) for kind, node in asked.items()}, _PROBE_SECONDS)
    sizes = {node["NodeID"]: answers.get(asked[_kind(node)], Sizes()) for node in nodes}

    def with_gpus(gpus: Mapping[str, int]) -> Cluster:
        order = sorted(sizes, key=lambda node: (-gpus.get(node, 0), -(sizes[node].host or 0)))
        cards = [sizes[node] for node in order if gpus.get(node)]
        return Cluster(
            tuple(Node(gpus.get(node, 0), sizes[node].host) for node in order),
            min((card.gpu for card in cards if card.gpu), default=None),
            all(card.bfloat16 for card in cards),
            min(
                filter(None, (find_gpu(card.gpu_name) for card in cards)),
                key=lambda kind: kind.bf16_flops,
                default=None,
            ),
        )

    return with_gpus({node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in nodes}), with_gpus(free)


def sizes_here(has_gpus: bool) -> Sizes:
    """Measure this node, without torch, which would take seconds to import.

    If its GPUs differ, the largest counts, since Ray may not have the others.
    """
    host = ray_internals.host_memory()
    cards = []
    for line in _nvidia_smi("memory.total,compute_cap,name") if has_gpus else ():
        with suppress(ValueError):  # a GPU that is lost, or that has no memory of its own, gives no numbers
            mebibytes, capability, *name = line.split(",")
            cards.append(Sizes(host, int(mebibytes) * 2**20, float(capability) >= 8, ",".join(name).strip()))
    return max(cards, key=lambda card: card.gpu or 0, default=Sizes(host))


def _uncounted_gpu() -> str | None:
    return gpus.uncounted_gpu(gpus.probe_node())


def _survivors(pids: Collection[int], seconds: float) -> list[int]:
    deadline = time.monotonic() + seconds
    while (left := list(filter(_holds_memory, pids))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return left


def _holds_memory(pid: int) -> bool:
    """Whether a killed process may still hold memory.

    A process shows as a zombie once its main thread has ended, but it is the last thread that frees the GPU.
    """
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def _nvidia_smi(fields: str) -> list[str]:
    """Query `nvidia-smi` for a line about each GPU. Its exit code is of no use: it fails if any one GPU does."""
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:  # well before the coordinator gives up on the node, so that its host memory is still told
        answer = subprocess.run(query, capture_output=True, check=False, timeout=_PROBE_SECONDS * 0.8)
    except (OSError, subprocess.SubprocessError):
        return []
    return answer.stdout.decode(errors="replace").splitlines()


def _kind(node: Mapping[str, Any]) -> _NodeKind:
    """A key that is equal for nodes with the same hardware.

    Ray's `memory` is what was free when the node started, so only its rough size tells nodes apart.
    """
    offer = node["Resources"]
    cards = frozenset(name for name in offer if name.startswith("accelerator_type:"))
    return _NodeKind(offer.get("GPU", 0), (offer["CPU"], cards, round(2 * math.log2(offer.get("memory") or 1))))


def _worker_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
