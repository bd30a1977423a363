"""The decisions behind recovery, without Ray."""

import pytest
import torch
from ray.exceptions import RayTaskError

from cluster.failures import classify_error
from cluster.hangs import HangDetector
from cluster.placement import Request, Resources, WorkerBounds, plan_placement, shrink_plan
from rloom.errors import RunError
from rloom.runs.folder import RunFolder
from rloom.runs.recoveries import RecoveryLog
from tests import tiny


def verdict(looks, awaited="ab"):
    vigil = HangDetector("abc", limit=10)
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
    return plan and [len(placements) for placements in plan.placements.values()]


def test_roles_shrink_in_proportion_by_whole_engines_and_within_their_bounds():
    requests = {"policy": Request(16), "reward": Request(1), "rollout": Request(8), "reward_funcs": Request(4, 0)}
    plan, bounds = (
        plan_placement(requests, Resources(64, 25)),
        {"policy": WorkerBounds(6), "rollout": WorkerBounds(4, 4)},
    )
    assert [counts(shrink_plan(plan, Resources(40, gpus), bounds)) for gpus in (25, 17, 11, 10, 0)] == [
        [16, 1, 8, 4],
        [12, 1, 4, 4],
        [6, 1, 4, 4],
        None,
        None,
    ]


def test_colocated_roles_shrink_together_and_keep_their_shares():
    plan = plan_placement({"policy": Request(), "reward": Request()}, Resources(64, 16), "colocated")
    smaller = shrink_plan(plan, Resources(32, 8), {})
    assert (counts(smaller), smaller.need.gpus, smaller.placements["policy"][0].gpus) == ([8, 8], 8, 0.5)


def test_only_restarts_that_get_no_further_count_towards_the_bound(tmp_path):
    recoveries = RecoveryLog(RunFolder(tmp_path), max_restarts=2)
    for steps_trained in (5, 3, 6, 7, 8, 8):
        recoveries.failed("died", "policy", "It died.", steps_trained)
        recoveries.recovered(2)
    with pytest.raises(RunError, match=r"It died.\n2 restarts"):
        recoveries.failed("died", "policy", "It died.", 4)
    assert [row.get("steps_lost") for row in tiny.read_jsonl(tmp_path / "recoveries.jsonl")] == [3, 1, 4, 5, 6, 6, None]


ILLEGAL_ACCESS = torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nCUDA kernel errors ...")
NCCL_ERROR = "NCCL error in: NCCLUtils.cpp:93, {}, NCCL version 2.28.9\n{}"


def failure_from(cause):
    trace = f'Traceback (most recent call last):\n  File "model.py", line 7, in forward\n{cause}'
    return classify_error(RayTaskError("update", trace, cause), "policy rank 1", "policy")


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        (ILLEGAL_ACCESS, "device fault"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "device fault"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`"), "device fault"),
        (RuntimeError("Triton Error [CUDA]: misaligned address"), "device fault"),
        (torch.distributed.DistBackendError(NCCL_ERROR.format("unhandled cuda error", "")), "device fault"),
        (torch.distributed.DistBackendError(NCCL_ERROR.format("invalid usage", "Duplicate GPU")), "collective error"),
        (torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device"), None),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), None),
    ],
)
def test_an_error_of_a_gpu_or_a_collective_keeps_its_traceback_and_is_no_lost_peer(cause, kind):
    failure = failure_from(cause)
    assert getattr(failure, "kind", None) == kind  # None is not retried
    assert "policy rank 1" in str(failure)
    assert "line 7, in forward" in str(failure)


@pytest.mark.parametrize(
    "cause",
    [
        RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4242"),
        RuntimeError("[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 3600000ms for recv operation"),
        torch.distributed.DistBackendError("NCCL communicator was aborted on rank 0."),
        torch.distributed.DistBackendError(NCCL_ERROR.format("unhandled system error", "Connection reset by peer")),
        torch.distributed.DistBackendError(NCCL_ERROR.format("remote process exited or there was a network error", "")),
        torch.distributed.DistNetworkError("Failed to recv, got 0 bytes."),
    ],
)
def test_a_lost_peer_gets_every_restart(tmp_path, cause):
    failure, recoveries = failure_from(cause), RecoveryLog(RunFolder(tmp_path), max_restarts=5)
    assert failure.kind == "disconnected"
    for _ in range(5):
        recoveries.failed(failure.kind, failure.role, str(failure), 3)
    with pytest.raises(RunError, match="5 restarts"):
        recoveries.failed(failure.kind, failure.role, str(failure), 3)


def test_a_device_fault_stops_the_run_if_it_comes_again_before_the_run_gets_further(tmp_path, caplog):
    failure, recoveries = failure_from(ILLEGAL_ACCESS), RecoveryLog(RunFolder(tmp_path), max_restarts=5)
    for steps_trained in (3, 9):
        recoveries.failed(failure.kind, failure.role, str(failure), steps_trained)
        recoveries.recovered(0)
    assert "line 7, in forward" in caplog.text
    recoveries.failed("died", "reward", "It died.", 4)
    with pytest.raises(RunError, match=r"(?s)illegal memory access.*in forward.*came again.*CUDA_LAUNCH_BLOCKING"):
        recoveries.failed(failure.kind, failure.role, str(failure), 9)
    rows = tiny.read_jsonl(tmp_path / "recoveries.jsonl")
    assert [row["recovered"] for row in rows] == [True, True, False, False]
    assert "\n" not in rows[0]["cause"]
    assert "in forward" in rows[0]["traceback"]
