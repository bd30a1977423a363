"""A further node at 127.0.0.1, as `ray.cluster_utils` starts one. That of `ray start` listens everywhere."""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    settings = RayParams(
        gcs_address=sys.argv[1],
        node_ip_address="127.0.0.1",
        num_cpus=4,
        num_gpus=int(sys.argv[2]),
        object_store_memory=200_000_000,
        dashboard_agent_listen_port=0,
    )
    node = Node(settings, head=False)
    print("Ray runtime started", flush=True)
    signal.pause()
