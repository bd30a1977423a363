"""The decisions behind recovery, without Ray."""

import pytest

from cluster.placement import Request, Supply, plan_placement
from cluster.shrinking import Bounds, shrunk
from cluster.vigil import Vigil
from rloom.errors import RunError
from rloom.runs.folder import RunFolder
from rloom.runs.recoveries import Recoveries
from tests import tiny


def verdict(looks, awaited="ab"):
    vigil = Vigil("abc", limit=10)
    for answers in looks:
        assert vigil.verdict(awaited) is None
        vigil.record(1, answers)
    return vigil.verdict(awaited)


def test_workers_may_wait_for_ever_for_one_that_makes_progress():
    assert verdict([{"a": False, "b": False, "c": look % 9 == 0} for look in range(1000)]) is None


def test_one_that_does_not_answer_is_named_although_others_work():
    assert verdict([{"a": True, "b": True}] * 10) == ("c", "has not answered for 10 s")


def test_in_a_deadlock_the_awaited_worker_that_stopped_first_is_named():
    worker, reason = verdict([{"a": True, "b": False, "c": False}] * 3 + [dict.fromkeys("abc", False)] * 10)
    assert (worker, reason[:29]) == ("b", "has made no progress for 13 s")


def counts(plan):
    return plan and [len(seats) for seats in plan.seats.values()]


def test_roles_shrink_in_proportion_by_whole_engines_and_within_their_bounds():
    requests = {"policy": Request(16), "reward": Request(1), "rollout": Request(8), "reward_funcs": Request(4, 0)}
    plan, bounds = plan_placement(requests, Supply(64, 25)), {"policy": Bounds(6), "rollout": Bounds(4, 4)}
    assert [counts(shrunk(plan, Supply(40, gpus), bounds)) for gpus in (25, 17, 11, 10, 0)] == [
        [16, 1, 8, 4],
        [12, 1, 4, 4],
        [6, 1, 4, 4],
        None,
        None,
    ]


def test_colocated_roles_shrink_together_and_keep_their_shares():
    plan = plan_placement({"policy": Request(), "reward": Request()}, Supply(64, 16), "colocated")
    smaller = shrunk(plan, Supply(32, 8), {})
    assert (counts(smaller), smaller.need.gpus, smaller.seats["policy"][0].gpus) == ([8, 8], 8, 0.5)


def test_only_restarts_that_get_no_further_count_towards_the_bound(tmp_path):
    recoveries = Recoveries(RunFolder(tmp_path), most=2)
    for steps_learned in (5, 3, 6, 7, 8, 8):
        recoveries.failed("died", "policy", "It died.", steps_learned)
        recoveries.recovered(2)
    with pytest.raises(RunError, match=r"It died.\n2 restarts"):
        recoveries.failed("died", "policy", "It died.", 4)
    assert [row.get("steps_lost") for row in tiny.read_jsonl(tmp_path / "recoveries.jsonl")] == [3, 1, 4, 5, 6, 6, None]
