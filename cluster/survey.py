"""What a cluster has: its resources, how many of them are free, and the size of its memories."""

import math
import subprocess
import time
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray._common.utils import get_system_memory
from ray._private.state import available_resources_per_node
from ray.util.placement_group import placement_group_table

from cluster.nodes import on_nodes
from cluster.placement import Supply
from rloom.planning.gpus import find_gpu
from rloom.planning.supply import Cluster, Node

_PROBE_SECONDS = 10
_SETTLING_SECONDS = 2


@dataclass(frozen=True)
class Sizes:
    """Of one node, in bytes. None if it did not tell."""

    host: int | None = None
    gpu: int | None = None
    bfloat16: bool = True
    gpu_name: str = ""


@dataclass(frozen=True)
class _Kind:
    gpus: float
    traits: Hashable


def cluster_supply() -> Supply:
    resources = ray.cluster_resources()
    return Supply(resources.get("CPU", 0), int(resources.get("GPU", 0)))


def free_supply() -> Supply:
    return Supply(ray.available_resources().get("CPU", 0), sum(free_gpus().values()))


def free_gpus() -> dict[str, int]:
    """By node. Ray's count lags behind a reservation that was just made or ended, as between a pipeline's stages."""
    unreserved = Counter({node["NodeID"]: node["Resources"].get("GPU", 0) for node in _worker_nodes()})
    for group in placement_group_table().values() if unreserved.total() else ():
        if group["state"] == "CREATED":
            for bundle, node in group["bundles_to_node_id"].items():
                unreserved[node] -= group["bundles"][bundle].get("GPU", 0)
    deadline = time.monotonic() + _SETTLING_SECONDS
    while True:
        available = available_resources_per_node()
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
    """Torch would take seconds to import. Of unlike GPUs the largest counts, since Ray may not have the others."""
    host = get_system_memory()  # a container's limit, if there is one
    cards = []
    for line in _nvidia_smi("memory.total,compute_cap,name") if has_gpus else ():
        with suppress(ValueError):  # a GPU that is lost, or that has no memory of its own, gives no numbers
            mebibytes, capability, *name = line.split(",")
            cards.append(Sizes(host, int(mebibytes) * 2**20, float(capability) >= 8, ",".join(name).strip()))
    return max(cards, key=lambda card: card.gpu or 0, default=Sizes(host))


def _nvidia_smi(fields: str) -> list[str]:
    """A line for each GPU. Its exit code is of no use: it fails if any one GPU does."""
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:  # well before the coordinator gives up on the node, so that its host memory is still told
        answer = subprocess.run(query, capture_output=True, check=False, timeout=_PROBE_SECONDS * 0.8)
    except (OSError, subprocess.SubprocessError):
        return []
    return answer.stdout.decode(errors="replace").splitlines()


def _kind(node: Mapping[str, Any]) -> _Kind:
    """Ray's `memory` is what was free when the node started, so only its rough size tells nodes apart."""
    offer = node["Resources"]
    cards = frozenset(name for name in offer if name.startswith("accelerator_type:"))
    return _Kind(offer.get("GPU", 0), (offer["CPU"], cards, round(2 * math.log2(offer.get("memory") or 1))))


def _worker_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
