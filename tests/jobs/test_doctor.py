import json
import os
import subprocess

import pytest
import torch

from jobs.cli import main
from rloom.doctor.checks import CHECKS
from tests.clusters import ROOT
from tests.forking.server import PYTHON, VARIABLE, python_path

on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="expects the results of a machine without GPUs")


def doctor(folder, *flags, path=()):
    environment = os.environ | {"PYTHONPATH": python_path(*path, ROOT)}
    command = [*PYTHON, "-m", "rloom", "doctor", "--output_dir", folder, *flags]
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert (folder / "doctor.json").exists(), finished.stdout + finished.stderr
    return finished, {check["check"]: check for check in json.loads((folder / "doctor.json").read_text())["checks"]}


def line_of(name, finished):
    return next(line for line in finished.stdout.splitlines() if line.split()[:1] == [name] and line[0] == " ")


@pytest.mark.ray
@on_the_cpu
def test_it_passes_here_and_says_what_it_skipped(forking, tmp_path):
    finished, results = doctor(tmp_path, "--checks", *(name for name in CHECKS if name != "vllm"))
    assert finished.returncode == 0, finished.stdout + finished.stderr
    others = {name: result["status"] for name, result in results.items() if result["status"] != "passed"}
    assert others == {name: "skipped" for name, check in CHECKS.items() if check.device == "GPU"}
    assert len(results) == len(CHECKS) - 1
    assert "It needs a GPU" in line_of("cuda_graphs", finished)
    assert "was replaced" in line_of("job", finished)
    assert "carried over" in results["job"]["summary"]
    assert [file.name for file in tmp_path.iterdir()] == ["doctor.json"]


@pytest.fixture(scope="module")
def planted(forking, tmp_path_factory):
    if VARIABLE not in os.environ:
        pytest.skip("the faults are planted in forked workers")
    checks = "nodes fused_head attention decoding weight_sync"
    return doctor(tmp_path_factory.mktemp("doctor"), "--checks", *checks.split(), path=[ROOT / "tests/jobs/planted"])


@pytest.mark.ray
@on_the_cpu
class TestPlantedFaults:
    def test_they_fail_their_own_lines_and_no_other(self, planted):
        finished, results = planted
        assert finished.returncode == 1
        assert "3 of 5 checks failed: attention, decoding, weight_sync." in finished.stderr
        assert results["nodes"]["status"] == results["fused_head"]["status"] == "passed"

    def test_wrong_attention_is_named_with_the_setting_that_avoids_it(self, planted):
        finished, results = planted
        assert "FAILED" in line_of("attention", finished)
        assert "packed log-probs differ" in line_of("attention", finished)
        assert results["attention"]["avoided_by"] == {"disabled_fast_paths": ["packing"]}
        assert "give jobs these flags: --disabled_fast_paths packing" in finished.stdout

    def test_one_wrong_bit_in_the_weights_is_found(self, planted):
        finished, _ = planted
        assert "FAILED" in line_of("weight_sync", finished)
        assert "host: 1 of " in line_of("weight_sync", finished)

    def test_a_check_that_builds_on_attention_runs_again_without_it_and_keeps_its_findings_in_a_crash(self, planted):
        result = planted[1]["decoding"]
        before, crash = result["findings"]
        assert result["ran_with"] == {"disabled_fast_paths": ["packing"]}
        assert before["status"] == "skipped" and "padded batches" in before["text"]
        assert crash["case"] == "llama, float32" and "crashed" in crash["text"]


@pytest.mark.ray
def test_a_check_is_ended_at_its_time_limit(cluster, tmp_path, capsys):
    assert main(["doctor", "--checks", "decoding", "--timeout", "0.2", "--output_dir", str(tmp_path)]) == 1
    assert "did not end within 0.2 s" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--checks atention", "Did you mean `attention`?"),
        ("--checks everything", "The checks are nodes, "),
        ("--timeout 0", "seconds above 0"),
        ("--gpus 0", "at least 1"),
        ("--gpus many", "invalid int value"),
        ("--rollout.runtime_env python", "takes a mapping"),
        ("--output_dir {used}", "will not overwrite"),
        ("--output_dir s3://bucket/doctor", "Set a folder"),
    ],
)
def test_a_mistake_exits_2_before_anything_starts(flags, message, tmp_path, capsys):
    (tmp_path / "doctor.json").write_text("{}")
    assert main(["doctor", *flags.format(used=tmp_path).split()]) == 2
    assert message in capsys.readouterr().err
