"""Jobs on two nodes of two logical GPUs each, through `ray job submit`."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml

from tests import manual, oracles, tiny
from tests.clusters import ROOT, SEVERAL_NODES, SMALL_NODE, Cluster, end, logical_gpus, started_cluster
from tests.forking.server import PYTHON, serving

pytestmark = [pytest.mark.ray, logical_gpus]

LAYOUT = {
    "policy": {"workers": 3, "zero_stage": 3},
    "reference": {"workers": 1, "gpus_per_worker": 0.25},
    "reward": {"workers": 1, "gpus_per_worker": 0.25},
    "rollout": {"workers": 1, "gpus_per_worker": 0.5},
    "reward_func_workers": 1,
}
FUNCTION = """
import os

def knows_the_token(completions):
    return [os.environ.get("HF_TOKEN") == "made-up-secret"] * len(completions)
"""


def assert_agrees_with_one_worker(cluster, addresses, train, base, folder):
    (folder / "function.py").write_text(FUNCTION)
    own = {"reward_funcs": f"{folder}/function.py:knows_the_token", "output_dir": str(folder / "run")}
    (folder / "config.yaml").write_text(yaml.safe_dump(base | LAYOUT | own))
    job = cluster.submit(
        "env", "HF_TOKEN=made-up-secret", *PYTHON, "-m", "jobs.rloo", "--config", f"{folder}/config.yaml"
    )
    assert job.returncode == 0, job.stdout + job.stderr

    workers = json.loads((folder / "run/workers.json").read_text())
    nodes = [worker["node"] for worker in workers if worker["role"] == "policy"]
    assert (set(nodes), nodes[0] != nodes[2]) == (set(addresses), True)
    assert len({worker["pid"] for worker in workers}) == 7

    expected, start = train(), oracles.saved(train(learning_rate=0).folder / "final")
    ours, theirs = (tiny.read_jsonl(run / "completions.jsonl") for run in (folder / "run", expected.folder))
    assert [row["completion"] for row in ours] == [row["completion"] for row in theirs]
    metrics = tiny.read_jsonl(folder / "run/metrics.jsonl")
    np.testing.assert_allclose([step["grad_norm"] for step in metrics], expected.metric("grad_norm"), rtol=1e-4)
    moved = oracles.saved(expected.folder / "final") - start
    assert oracles.relative_error(oracles.saved(folder / "run/final") - start, moved) < 1e-3

    assert metrics[0]["rewards/knows_the_token/mean"] == 1
    assert not any(b"made-up-secret" in file.read_bytes() for file in (folder / "run").rglob("*") if file.is_file())


@contextmanager
def namespace():
    """A network with only loopback: its holder's pid, and what goes before a command to run it in there."""
    has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    if not has_tools or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, nsenter, ip, and the right to make a network namespace")
    holder = subprocess.Popen(["unshare", "--net", "sleep", "900"])
    own = Path(f"/proc/{holder.pid}/ns/net")
    try:
        while own.readlink() == Path("/proc/self/ns/net").readlink():
            time.sleep(0.05)
        within = ["nsenter", f"--net={own}"]
        subprocess.run([*within, "ip", "link", "set", "lo", "up"], check=True)
        yield holder.pid, within
    finally:
        end(list(processes_in(own)))  # `ray start` leaves its node behind
        holder.wait()


def processes_in(network):
    inode = network.stat().st_ino
    assert inode != Path("/proc/self/ns/net").stat().st_ino
    for process in psutil.process_iter():
        with suppress(OSError):
            if Path(f"/proc/{process.pid}/ns/net").stat().st_ino == inode:
                yield process


def shell(cluster, script, folder, **variables):
    command = [*cluster.within, "bash", "-ec", script]
    with tempfile.TemporaryFile("w+") as log:  # a pipe would stay open for as long as a node lives
        code = subprocess.call(
            command, cwd=folder, env=cluster.environment | variables, stdout=log, stderr=log, timeout=400
        )
        log.seek(0)
        output = log.read()
    assert code == 0, f"{script}\n{output}"
    return output


def write_programs(folder, **scripts):
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)


@pytest.fixture(scope="module")
def by_hand(tmp_path_factory):
    """Two nodes that the manual's commands have started. Each has its own home, and its own fork server."""
    # A node at any address but 127.0.0.1 listens on every interface, so it must have none but loopback.
    with namespace() as (_, within), tempfile.TemporaryDirectory(prefix="ray") as home, ExitStack() as stack:
        cluster, worker, programs = Cluster(home), Path(home, "worker"), tmp_path_factory.mktemp("programs")
        cluster.within, cluster.dashboard = within, 8265
        worker.mkdir()
        python = shlex.join(PYTHON)
        write_programs(
            programs, ssh=f'cd {worker} && sh -c "$2"', python=f'exec {python} "$@"', rloom='exec python -m rloom "$@"'
        )
        cluster.environment["PATH"] = f"{programs}{os.pathsep}{cluster.environment['PATH']}"
        del cluster.environment["RAY_AUTH_TOKEN"]
        for line in manual.commands("start"):
            variables = {}
            if line.startswith("ray start"):
                line += f" --num-cpus 4 --num-gpus 2 {SMALL_NODE}"
                variables = stack.enter_context(serving(within))
            if "HEAD" in line:
                line = line.replace("HEAD", "127.0.0.1") + f" --node-ip-address 127.0.0.2 --temp-dir {worker}"
                variables |= SEVERAL_NODES | {"HOME": str(worker)}
            output = shell(cluster, line, home, **variables)
        deadline = time.monotonic() + 120
        while output.count(" node_") < 2:  # the last command is repeated "until it lists every node"
            assert time.monotonic() < deadline, output
            output = shell(cluster, line, home)
        yield cluster


def test_a_policy_across_two_nodes_agrees_with_one_worker(by_hand, train, base, tmp_path):
    assert_agrees_with_one_worker(by_hand, ["127.0.0.1", "127.0.0.2"], train, base, tmp_path)


def test_the_jobs_that_the_manual_submits_run(by_hand, tmp_path):
    """The project folder is the tutorial's."""
    models, project = manual.save_models(tmp_path / "models"), tmp_path / "project"
    project.mkdir()
    for _, name, text in manual.blocks(ROOT / "docs/tutorial.md"):
        if name:
            (project / name).write_text(text, encoding="utf-8")
    shell(by_hand, f"{sys.executable} make_data.py", project)
    model = models["HuggingFaceTB/SmolLM2-135M-Instruct"]
    small = f"--model_name_or_path {model} --max_steps 1 --num_generations 2 --prompts_per_step 2 --policy.workers 1"
    small += " --eval_dataset_size 2 --max_completion_length 4"
    rows = tiny.write_jsonl(tmp_path / "posts.jsonl", manual.PROMPTS)
    tldr = f"--dataset_name {rows} --tokenizer_name_or_path {model} --reward_append_eos false"
    tldr += f" --reward_model_name_or_path {models['runs/reward/final']}"
    variables = ""
    for number, line in enumerate(manual.commands("submit")):
        if line.startswith("export"):
            variables += f"{line}; "
        elif line.endswith("doctor"):
            assert "passed" in shell(by_hand, f"{line} --checks nodes", project)
        else:
            line = line.replace("/shared/runs", f"{tmp_path}/{number}") + f" {small}"
            is_recipe = "configs/tldr" in line
            shell(by_hand, f"{variables}{line} {tldr * is_recipe}", ROOT if is_recipe else project)
            assert len(list(tmp_path.glob(f"{number}/*/final/model.safetensors"))) == 1


@contextmanager
def linked_namespaces(addresses):
    """Two, with a cable between them and no other route."""
    with namespace() as (_, first), namespace() as (pid, second):
        subprocess.run([*first, *f"ip link add wire type veth peer name wire netns {pid}".split()], check=True)
        for within, address in zip((first, second), addresses, strict=True):
            script = f"ip address add {address}/24 dev wire && ip link set wire up"
            subprocess.run([*within, "sh", "-c", script], check=True)
        yield first, second


@pytest.mark.skipif(not os.environ.get("RLOOM_TEST_NAMESPACES"), reason="needs root: set RLOOM_TEST_NAMESPACES=1")
def test_nothing_depends_on_loopback(train, base, tmp_path):
    addresses = ["192.0.2.1", "192.0.2.2"]
    with linked_namespaces(addresses) as (first, second), started_cluster(2, addresses[0], first) as cluster:
        cluster.add_node(2, addresses[1], second)
        assert_agrees_with_one_worker(cluster, addresses, train, base, tmp_path)
