"""Small values that workers post while they are at work, in the cluster's key-value store.

An actor answers no call during another, unless Ray moves all its calls off the main thread. There, reward functions
could use no alarms, and glibc would not keep large tensors' memory.
"""

import json
from collections.abc import Sequence
from typing import Any

from ray.experimental.internal_kv import internal_kv_get_gcs_client

_NAMESPACE = b"rloom"


def post(key: str, value: Any) -> None:
    internal_kv_get_gcs_client().internal_kv_put(key.encode(), json.dumps(value).encode(), True, _NAMESPACE)


def read(keys: Sequence[str]) -> list[Any]:
    """None for each that has not been posted."""
    found = internal_kv_get_gcs_client().internal_kv_multi_get([key.encode() for key in keys], _NAMESPACE)
    return [json.loads(found.get(key.encode(), b"null")) for key in keys]


def forget(prefix: str) -> None:
    internal_kv_get_gcs_client().internal_kv_del(prefix.encode(), True, _NAMESPACE)
