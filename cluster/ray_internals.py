"""Every use of Ray's private modules. They may change in any release, so pyproject.toml caps Ray's minor version."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray._common.utils import get_system_memory
from ray._private import ray_constants, state
from ray._private.node import Node
from ray.core.generated import autoscaler_pb2
from ray.experimental.internal_kv import internal_kv_get_gcs_client

_NAMESPACE = b"rloom"
_STATUS_SECONDS = 10


def kv_put(key: str, value: Any) -> None:
    """Post a small JSON value in the cluster's key-value store, as a worker does while it is busy with a call.

    An actor answers no call during another, unless Ray moves all its calls off the main thread. There, reward functions
    could not use SIGALRM, and glibc would not keep large tensors' memory.
    """
    internal_kv_get_gcs_client().internal_kv_put(key.encode(), json.dumps(value).encode(), True, _NAMESPACE)


def kv_get(keys: Sequence[str]) -> list[Any]:
    """The values of these keys, with None for each that has not been posted."""
    values = internal_kv_get_gcs_client().internal_kv_multi_get([key.encode() for key in keys], _NAMESPACE)
    return [json.loads(values.get(key.encode(), b"null")) for key in keys]


def kv_delete(prefix: str) -> None:
    internal_kv_get_gcs_client().internal_kv_del(prefix.encode(), True, _NAMESPACE)


def cluster_status() -> Any:
    """The states of the nodes and of the autoscaler, as `ray status` reads them."""
    reply = internal_kv_get_gcs_client().get_cluster_status(timeout_s=_STATUS_SECONDS)
    return autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]


def legacy_autoscaler_report() -> dict[str, Any]:
    """The report of the older autoscaler, which KubeRay may run. It shows its launches nowhere else."""
    status = internal_kv_get_gcs_client().internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS.encode(), None)
    return json.loads(status or "{}").get("autoscaler_report") or {}


def available_resources_per_node() -> dict[str, dict[str, float]]:
    return state.available_resources_per_node()


def host_memory() -> int:
    """This node's memory in bytes, or its container's limit if there is one."""
    return get_system_memory()


def session_folder() -> str:
    return ray._private.worker.global_worker.node.get_session_dir_path()


@contextmanager
def single_node_mode() -> Iterator[None]:
    """Make Ray take 127.0.0.1 as its address. It read the variable that says so when it was imported."""
    with _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def without_api_server() -> Iterator[None]:
    """Keep `ray.init` from starting Ray's API server, from which a private Ray needs nothing.

    That process asks the cloud metadata addresses which cloud it is on, even with the dashboard and usage statistics
    off, and no setting stops it. Should Ray rename the method, this fails rather than letting the look-up through.
    """
    with _replaced(Node, "start_api_server", lambda *_, **__: None):
        yield


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
