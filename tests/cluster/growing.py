"""A coordinator that starts jobs on an autoscaling cluster, and prints what became of each."""

import json
import time

import ray
from ray.util.placement_group import placement_group_table

from actors.starting import start_roles
from cluster.connection import connect
from cluster.nodes import survey
from cluster.worker import Worker
from rloom.config.loading import load_config
from rloom.config.sft import SftConfig
from rloom.errors import UserError
from rloom.runs.terminal import show_messages


def job(workers):
    settings = {"model_name_or_path": "m", "check_memory": False, "policy.workers": workers}
    return start_roles(load_config(SftConfig, settings), {"policy": Worker})


def happenings():
    yield "at first", ray.cluster_resources()
    started = time.monotonic()
    try:
        job(9)
    except UserError as error:
        yield "too large", [str(error), time.monotonic() - started]
    with job(3) as first:
        whole, free = survey()
        yield "survey", [[node.gpus for node in whole.nodes], free.gpus, whole.gpu_memory, whole.nodes[0].host_memory]
        with job(None) as second:
            yield "side by side", [len(first["policy"]), len(second["policy"])]
    with job(None) as third:
        yield "afterwards", len(third["policy"])
    yield "reservations", list({group["state"] for group in placement_group_table().values()})


if __name__ == "__main__":
    show_messages()
    with connect():
        print("RESULT", json.dumps(dict(happenings())))
