import pytest

from cluster import checks
from cluster.failures import Setback
from cluster.launch import launch
from cluster.placement import Request, plan_placement
from cluster.survey import cluster_supply
from cluster.worker import Worker
from rloom.errors import RunError, UserError

pytestmark = pytest.mark.ray


def started(kind):
    return launch(plan_placement({"policy": Request(2)}, cluster_supply()), {"policy": kind}, 60)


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
            checks.wait_for_collective(groups["policy"].call("join"), 2)


def test_an_error_in_a_worker_is_named_with_its_traceback_and_is_no_setback(cluster):
    class Faulty(Worker):
        def divide(self):
            return 1 / self._rank

    with started(Faulty) as groups, pytest.raises(RunError, match=r"(?s)policy rank 0 on node.*in divide") as failure:
        groups["policy"].call("divide").get()
    assert not isinstance(failure.value, Setback)
