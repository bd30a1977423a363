import psutil
import pytest

from cluster import checks, nodes
from cluster.failures import RecoverableError
from cluster.nodes import cluster_resources
from cluster.placement import Request, plan_placement
from cluster.pool import launch
from cluster.worker import TorchWorker, Worker
from rloom import gpus
from rloom.errors import RunError, UserError

pytestmark = pytest.mark.ray


def started(kind):
    return launch(plan_placement({"policy": Request(2)}, cluster_resources()), {"policy": kind}, 60)


def test_a_node_with_another_library_is_refused_by_name(cluster):
    class Older(Worker):
        def versions(self):
            return super().versions() | {"torch": "1.0", "peft": None}

    with pytest.raises(UserError, match=r"node 127.0.0.1 .* torch 1.0 \(not 2.*peft missing"), started(Older):
        pass


def test_a_rank_that_never_comes_and_a_folder_that_is_not_shared_are_named(cluster, tmp_path):
    class Late(Worker):
        def join(self):
            import time

            time.sleep(60 * self._rank)

    with started(Late) as groups:
        with pytest.raises(UserError, match=r"on node 127.0.0.1 cannot see"):
            checks.check_shared_folder(groups.values(), tmp_path / "only on the coordinator")
        with pytest.raises(RunError, match=r"Still waiting: policy rank 1 on node 127.0.0.1\. "):
            checks.wait_for_collective(groups["policy"].call(Late.join), 2)


def test_an_error_in_a_worker_is_named_with_its_traceback_and_is_no_setback(cluster):
    class Faulty(Worker):
        def divide(self):
            return 1 / self._rank

    with started(Faulty) as groups, pytest.raises(RunError, match=r"(?s)policy rank 0 on node.*in divide") as failure:
        groups["policy"].call(Faulty.divide).get()
    assert not isinstance(failure.value, RecoverableError)


def test_a_worker_that_cannot_use_its_nodes_gpu_is_refused_before_it_joins_also_as_a_replacement(cluster, tmp_path):
    class OnAGpuNode(TorchWorker):
        """Ray gives it a GPU. That is a logical one, until the marker says that the node really has one."""

        def __init__(self, *arguments):
            import ray

            ray.get_gpu_ids = lambda: [0]
            gpus.torch_cuda_error = lambda: "The NVIDIA driver on your system is too old."
            real = gpus.NodeGpus("470.57.02", "11.4", (gpus.Gpu("A100", 0, (8, 0)),))
            gpus.probe_node = lambda: real if (tmp_path / "marker").exists() else gpus.NodeGpus()
            super().__init__(*arguments)

    with launch(plan_placement({"policy": Request(1)}, cluster_resources()), {"policy": OnAGpuNode}, 60) as groups:
        assert groups["policy"].infos[0].device == "cpu (logical GPU 0)"
        (tmp_path / "marker").touch()
        with pytest.raises(UserError, match=r"policy rank 0 on node .* driver 470\.57\.02.* too old"):
            groups["policy"].pool.start(["policy"])


def test_a_gpu_that_ray_could_not_count_is_an_error_unless_the_cpu_was_asked_for(cluster, monkeypatch):
    broken = gpus.NodeGpus("550.90.07", nvml_error="libnvidia-ml.so.1: cannot open", device_files=("/dev/nvidia0",))
    monkeypatch.setattr(gpus, "probe_node", lambda: broken)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match=r"node 127.0.0.1 .* driver 550\.90\.07.* LD_LIBRARY_PATH"):
        nodes.check_drivers()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    nodes.check_drivers()


def test_new_workers_start_and_a_job_ends_only_once_the_killed_ones_have_gone(cluster, monkeypatch):
    """A stopped process outlives `ray.kill` by seconds, as does one that has a GPU's memory to give back."""

    class Follower(Worker):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._living = list(filter(nodes._holds_memory, psutil.pids()))

        def was_alive(self, pid):
            return pid in self._living

    monkeypatch.setattr(nodes, "_EXIT_SECONDS", 30)
    with started(Follower) as groups:
        group = groups["policy"]
        psutil.Process(old := group.infos[1].pid).suspend()
        group.pool.start(["policy"])
        assert group.call(Follower.was_alive, old).get() == [False, False]
        last = [info.pid for info in group.infos]
    assert not any(map(nodes._holds_memory, last))


def test_torchs_settings_reach_the_workers_and_the_choice_of_gpus_does_not(cluster, monkeypatch):
    class Reader(Worker):
        def read(self, names):
            import os

            return [os.environ.get(name) == "1" for name in names]

    names = ["PYTORCH_NO_CUDA_MEMORY_CACHING", "TORCH_SHOW_CPP_STACKTRACES", "CUDA_LAUNCH_BLOCKING"]
    for name in [*names, "CUDA_VISIBLE_DEVICES"]:
        monkeypatch.setenv(name, "1")
    with started(Reader) as groups:
        assert groups["policy"][0].call(Reader.read, [*names, "CUDA_VISIBLE_DEVICES"]).get() == [[True] * 3 + [False]]
