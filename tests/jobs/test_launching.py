"""The two ways in which users start a job, each in processes of its own."""

import ipaddress
import json
import os
import sys
import time
from contextlib import suppress

import psutil
import pytest
import yaml

from tests import tiny
from tests.clusters import ROOT, end, logical_gpus, started_cluster
from tests.forking.server import PYTHON

pytestmark = pytest.mark.ray


@pytest.fixture
def config(base, tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(base))
    return str(tmp_path / "config.yaml")


def is_loopback(address):
    address = ipaddress.ip_address(address)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_the_demo_on_a_private_ray_stays_on_loopback_and_leaves_nothing_behind(files, tmp_path):
    flags = f"--model_name_or_path {files.policy} --reward_model_name_or_path {files.reward} --reward_label 0 --beta 0"
    flags += " --max_steps 3 --policy.workers 2"
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "GLOO_"))}
    with (tmp_path / "log").open("w") as log:
        command = [sys.executable, "-m", "jobs.demo", *flags.split()]
        job = psutil.Popen(command, cwd=tmp_path, env=environment | {"PYTHONPATH": str(ROOT)}, stdout=log, stderr=log)
    family, commands, addresses, deadline = {job}, set(), set(), time.monotonic() + 300
    try:
        while job.poll() is None and time.monotonic() < deadline:
            family |= set(job.children(recursive=True))
            for process in family:
                with suppress(psutil.Error):
                    commands.add(" ".join(process.cmdline()[:3]))
                    addresses |= {end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end}
            time.sleep(0.3)
        _, left = psutil.wait_procs(family, timeout=20)
        left = [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
    finally:
        end(family)

    output = (tmp_path / "log").read_text()
    assert job.returncode == 0, output
    assert addresses
    assert [address for address in addresses if not is_loopback(address)] == []
    assert any("raylet" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)  # the process that asks for cloud metadata
    assert left == []
    [folder] = (tmp_path / "runs").iterdir()
    for part in (str(folder), "step 3/3  reward", "tokens/s", "left", "before: ", "after: "):
        assert part in output
    assert "\x1b[" not in output


@pytest.fixture(scope="module")
def submit(forking):
    with started_cluster(gpus=3) as cluster:
        yield cluster.submit


def devices(folder):
    return {worker["role"]: worker["device"] for worker in json.loads((folder / "workers.json").read_text())}


@logical_gpus
def test_a_submitted_job_gives_each_role_its_own_gpu_and_equals_a_local_one(submit, train, config, tmp_path):
    job = submit(*PYTHON, "-m", "jobs.rloo", "--config", config, "--output_dir", str(tmp_path / "run"))
    assert job.returncode == 0, job.stdout
    assert sorted(devices(tmp_path / "run").values()) == [f"cpu (logical GPU {n})" for n in range(3)]
    submitted, local = (tiny.read_jsonl(folder / "completions.jsonl") for folder in (tmp_path / "run", train().folder))
    assert [line["completion"] for line in submitted] == [line["completion"] for line in local]
    assert (tmp_path / "run/final/model.safetensors").exists()


@logical_gpus
def test_colocated_roles_share_a_gpu(submit, config, tmp_path):
    flags = ["--placement", "colocated", "--policy.workers", "1", "--beta", "0", "--output_dir", str(tmp_path / "run")]
    job = submit(*PYTHON, "-m", "rloom", "rloo", "--config", config, *flags)
    assert job.returncode == 0, job.stdout
    assert devices(tmp_path / "run")["policy"] == devices(tmp_path / "run")["reward"] != "cpu"


@logical_gpus
def test_an_output_dir_inside_rays_copy_of_the_working_directory_is_refused(submit, config):
    job = submit("rloom", "rloo", "--config", config, "--output_dir", "results")
    assert job.returncode != 0
    assert "would vanish" in job.stdout
