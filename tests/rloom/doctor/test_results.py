import math
from dataclasses import replace
from typing import get_args

import pytest

from rloom.config.flags import parse_flags
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.doctor.checks import CHECKS
from rloom.doctor.hardware import NodeReport, check_nccl_speed, check_node, nccl_transports
from rloom.doctor.results import Case, Finding, Result, as_flags, checks_to_retry, fix_for, merged
from rloom.doctor.task import check_groups, check_rewards
from rloom.fast_paths import FastPath

FAILURE = Finding("failed", "wrong")
VERSIONS = {"torch": "2.13.0", "transformers": "5.27.1", "deepspeed": "0.20.3"}
NODE = NodeReport("8 x H100; NVIDIA driver 580.1", True, None, VERSIONS, "Python 3.12.1", ())


def test_an_error_that_is_not_a_number_fails():
    assert [Finding.of_error("error", value, 1).status for value in (1, 1.1, math.nan)] == ["passed", *["failed"] * 2]


def test_the_setting_that_avoids_a_failure_is_that_of_its_case():
    result = Result("weight_sync").add(Case("host"), Finding("passed", "2 GB/s"))
    result.add(Case("auto", {"rollout.weight_sync": "host"}), FAILURE)
    assert (result.summary, result.avoided_by) == ("auto: wrong", {"rollout.weight_sync": "host"})


def test_the_flags_that_it_advises_are_flags_of_a_job(base):
    flags = as_flags(merged(check.avoided_by for check in CHECKS.values())).split()
    config = load_config(RlooConfig, base, *parse_flags(RlooConfig, flags, "rloom rloo", ""))
    assert config.disabled_fast_paths == sorted(set(get_args(FastPath)) - {"overlap_comm"})  # that is a case of `zero`
    assert config.rollout.cuda_graphs is False


def test_checks_run_again_with_the_setting_of_the_first_cause_alone():
    results = [Result(name).add(FAILURE) for name in ("attention", "varlen_attention", "decoding", "all_reduce")]
    plain = {"disabled_fast_paths": ["packing"]}
    assert checks_to_retry(results) == {"varlen_attention": plain, "decoding": plain}
    assert checks_to_retry([results[0], Result("decoding", plain).add(FAILURE)]) == {}


def test_a_failure_that_no_setting_avoids_is_named_as_a_likely_cause():
    results = [Result(name).add(FAILURE) for name in ("all_reduce", "job")]
    assert checks_to_retry(results) == {}
    assert "may follow from the failure of all_reduce" in fix_for(results[1], results)


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({}, "passed", "8 x H100"),
        ({"gpu_fault": "The driver is too old."}, "failed", "too old"),
        ({"versions": VERSIONS | {"torch": "2.11.0"}}, "failed", "torch 2.11.0 (not 2.13.0)"),
        ({"has_gpu": False}, "warning", "run on the CPU"),
        ({"unusable_rdma": ("mlx5_0",)}, "warning", "mlx5_0 without libibverbs"),
    ],
)
def test_a_node_is_judged_by_its_driver_its_libraries_and_its_adapters(changes, status, words):
    result = Result("nodes").add(*check_node(replace(NODE, **changes), 8, VERSIONS, has_peers=True))
    assert result.status == status and words in result.summary


def test_nccls_transports_are_read_from_its_log():
    lines = ["0[0] -> 1[1] via P2P/CUMEM/read", "1[1] -> 8[0] [send] via NET/IB/0/GDRDMA", "[receive] via NET/Socket/0"]
    log = "\n".join(f"host:1:2 [0] NCCL INFO Channel 00/0 : {line}" for line in lines)
    assert nccl_transports(log) == {"P2P", "NET/IB", "NET/Socket"}


@pytest.mark.parametrize(
    ("bandwidth", "nodes", "transports", "words"),
    [
        (40, 2, ["NET/IB"], None),
        (4, 1, ["SHM"], None),
        (9, 2, ["NET/Socket"], "uses TCP"),
        (1.2, 2, [], "looks like TCP"),
        (0.8, 1, ["SHM"], "slow for one node"),
    ],
)
def test_a_link_that_looks_like_tcp_gets_a_warning(bandwidth, nodes, transports, words):
    warnings = [finding.text for finding in check_nccl_speed(bandwidth, nodes, transports)]
    assert [words in text for text in warnings] == ([True] if words else [])


def test_a_reward_that_only_wanders_fails():
    assert check_rewards([0.47, 0.52, 0.5, 0.55, 0.53, 0.56]).status == "failed"
    assert check_rewards([0.47, 0.52, 0.6, 0.75, 0.83, 0.9]).status == "passed"


def test_a_run_that_loses_or_never_carries_groups_fails():
    def status(*steps):
        return check_groups([{"rollout/finished_groups": a, "rollout/carried_groups": b} for a, b in steps]).status

    assert status((1, 15), (17, 14)) == "passed"
    assert status((1, 15), (2, 14)) == status((16, 0), (16, 0)) == "failed"
