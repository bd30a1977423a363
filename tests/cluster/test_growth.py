"""A job's waits at its start, on a clock and a cluster of eight GPUs that are only described."""

from types import SimpleNamespace

import pytest

from actors import starting
from cluster import autoscaling
from cluster.autoscaling import AutoscalerResponse, WaitLimits
from cluster.placement import Resources
from cluster.worker import Worker
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.errors import UserError


@pytest.fixture
def start(monkeypatch):
    """Returns the GPUs that the job has reserved, if any, and the seconds that it took."""

    def run(free, answer, **settings):
        now = 0.0

        def request(bundles, **_):
            def wait(seconds):
                nonlocal now
                now += seconds
                return len(bundles) <= free

            return SimpleNamespace(wait=wait)

        def launch(plan, classes, held, environments, growth):
            return autoscaling.wait_for(request(plan.bundles), "", WaitLimits(held, growth)) and plan.need.gpus

        monkeypatch.setattr(autoscaling, "time", SimpleNamespace(monotonic=lambda: now))
        monkeypatch.setattr(autoscaling, "ray", SimpleNamespace(nodes=list, cluster_resources=lambda: {"GPU": 8}))
        monkeypatch.setattr(autoscaling, "placement_group", request)
        monkeypatch.setattr(autoscaling, "remove_placement_group", lambda request: None)
        monkeypatch.setattr(autoscaling, "_answer_to", lambda request: answer(now))
        monkeypatch.setattr(autoscaling, "may_grow", lambda: True)
        monkeypatch.setattr(starting, "launch", launch)
        monkeypatch.setattr(starting, "check_drivers", lambda: None)
        for module in (autoscaling, starting):
            monkeypatch.setattr(module, "cluster_resources", lambda: Resources(64, 8))
            monkeypatch.setattr(module, "free_resources", lambda: Resources(64, free))
        sizes = {"policy.workers": 8, "rollout.workers": 8, "check_memory": False}
        config = load_config(RlooConfig, {"model_name_or_path": "m", "reward_funcs": "a:b"}, sizes, settings)
        return starting.start_roles(config, {"policy": Worker, "rollout": Worker}), now

    return run


def test_roles_share_the_free_gpus_if_the_nodes_for_more_stay_pending(start, caplog):
    assert start(8, lambda now: AutoscalerResponse.GROWING) == (8, pytest.approx(900, abs=5))
    assert "nodes for 16 GPUs have not come" in caplog.text


def test_nodes_that_stay_pending_for_the_fewest_gpus_too_are_an_error(start):
    with pytest.raises(UserError, match=r"needs 8 GPUs.*still starting"):
        start(0, lambda now: AutoscalerResponse.GROWING)


@pytest.mark.parametrize("answer", [AutoscalerResponse.NONE, AutoscalerResponse.DECLINED])
@pytest.mark.parametrize(("settings", "seconds"), [({}, 30), ({"placement_timeout": 200}, 200)])
def test_all_waits_for_gpus_that_others_hold_share_one_deadline(start, answer, settings, seconds):
    assert start(0, lambda now: answer, **settings) == (False, seconds)


def test_the_time_that_nodes_were_starting_does_not_count_against_the_deadline(start):
    assert start(0, lambda now: AutoscalerResponse.GROWING if now <= 100 else AutoscalerResponse.NONE) == (False, 130)
