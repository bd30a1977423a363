"""With Ray's own autoscaler, whose provider starts each node as processes on this machine."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider

from cluster import autoscaling
from cluster.autoscaling import AutoscalerResponse, WaitLimits
from rloom.errors import UserError
from tests.clusters import ROOT, Cluster, end, free_port, logical_gpus
from tests.forking.server import PYTHON, python_path


class Growing(Cluster):
    """A head without CPUs, and up to two nodes of two 24 GiB GPUs."""

    def start(self):
        gpu_node = {"resources": {"CPU": 4, "GPU": 2, "object_store_memory": 10**8}, "max_workers": 2}
        types = {"ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0}, "gpu": gpu_node}
        # By its own name the provider would want a file of defaults that Ray's wheel lacks.
        provider = {"type": "external", "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider"}
        provider |= {"gcs_address": f"127.0.0.1:{self.port}", "launch_multiple": True}
        provider |= dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True)
        config = {
            "cluster_name": "growing",
            "max_workers": 2,
            "idle_timeout_minutes": 10,
            "provider": provider | {"head_node_id": FAKE_HEAD_NODE_ID},
            "available_node_types": {name: own | {"node_config": {}} for name, own in types.items()},
            "head_node_type": "ray.head.default",
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
        }
        commands = ("setup", "head_setup", "worker_setup", "initialization", "head_start_ray", "worker_start_ray")
        config |= {f"{name}_commands": [] for name in commands}
        Path(self.home, "autoscaling.json").write_text(json.dumps(config))
        Path(self.home, "nvidia-smi").write_text("#!/bin/sh\necho 24576, 8.6\necho 24576, 8.6\n")
        Path(self.home, "nvidia-smi").chmod(0o755)
        self.environment["PATH"] = f"{self.home}{os.pathsep}{self.environment['PATH']}"
        self.environment |= {
            "PYTHONPATH": python_path(ROOT),
            "RAY_FAKE_CLUSTER": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        self.environment |= {
            "RAY_enable_autoscaler_v2": "1",
            "RAY_NODE_TYPE_NAME": "ray.head.default",
        }  # as `ray up` sets them
        self.environment |= dict.fromkeys(
            ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID
        )
        flags = f"--head --port {self.port} --include-dashboard false --ray-client-server-port {free_port()}"
        self._start(f"{flags} --autoscaling-config {self.home}/autoscaling.json", 0, None, (), cpus=0)


@pytest.fixture(scope="module")
def grown(forking):
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        cluster = Growing(home)
        try:
            cluster.start()
            job = subprocess.run(
                [*PYTHON, "-m", "tests.cluster.growing"],
                env=cluster.environment | {"RAY_ADDRESS": f"127.0.0.1:{cluster.port}"},
                cwd=ROOT,
                capture_output=True,
                text=True,
                timeout=120,
            )
        finally:
            family = [own for node in cluster.nodes for own in (node, *node.children(recursive=True))]
            end(family)
            psutil.wait_procs(family, timeout=10)
    assert job.returncode == 0, job.stdout + job.stderr
    return json.loads(re.search("RESULT (.*)", job.stdout)[1]) | {"output": job.stdout + job.stderr}


@pytest.mark.ray
@logical_gpus
class TestOnAHeadWithoutCpus:
    def test_stated_sizes_are_requested_and_waited_for(self, grown):
        assert not {"CPU", "GPU"} & set(grown["at first"])
        assert re.search(r"needs 3 GPUs, and the cluster has .* Waiting up to 900 s", grown["output"])
        assert grown["side by side"][0] == 3

    def test_a_job_beyond_the_autoscalers_limit_is_refused_in_time_and_nothing_stays_reserved(self, grown):
        message, seconds = grown["too large"]
        assert "needs 9 GPUs, and the cluster has 0 and will not grow that far" in message
        assert seconds < 45
        assert grown["reservations"] == ["REMOVED"]

    def test_a_job_of_open_size_takes_what_is_free(self, grown):
        assert (grown["side by side"], grown["afterwards"]) == ([3, 1], 4)

    def test_the_coordinator_learns_the_memory_of_the_other_nodes(self, grown):
        *gpus, host = grown["survey"]
        assert gpus == [[2, 2], 1, 24 * 2**30]
        assert 0 < host <= psutil.virtual_memory().total


@pytest.fixture
def never_ready(monkeypatch):
    monkeypatch.setattr("ray.nodes", list)
    monkeypatch.setattr("ray.cluster_resources", lambda: {"GPU": 2})
    return SimpleNamespace(wait=lambda seconds: False)


def test_nodes_that_never_arrive_end_the_wait_with_need_and_supply(never_ready, monkeypatch):
    monkeypatch.setattr(autoscaling, "_answer_to", lambda request: AutoscalerResponse.GROWING)
    with pytest.raises(UserError, match=r"needs 8 GPUs, and after 0.1 s the cluster has 2 GPUs.*`autoscale_timeout`"):
        autoscaling.wait_for(never_ready, "8 GPUs", WaitLimits(0.01, 0.1))


def test_a_cluster_that_starts_no_node_is_not_given_the_time_for_one(never_ready, monkeypatch):
    monkeypatch.setattr(autoscaling, "_answer_to", lambda request: AutoscalerResponse.NONE)
    assert not autoscaling.wait_for(never_ready, "8 GPUs", WaitLimits(0.01, 900))
