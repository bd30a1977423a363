"""One job over two nodes of two logical GPUs each, through `ray job submit`."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests import oracles, tiny
from tests.clusters import logical_gpus, started_cluster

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
        "env", "HF_TOKEN=made-up-secret", "python", "-m", "jobs.rloo", "--config", str(folder / "config.yaml")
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
    try:
        own = Path(f"/proc/{holder.pid}/ns/net")
        while own.readlink() == Path("/proc/self/ns/net").readlink():
            time.sleep(0.05)
        within = ["nsenter", f"--net={own}"]
        subprocess.run([*within, "ip", "link", "set", "lo", "up"], check=True)
        yield holder.pid, within
    finally:
        holder.kill()
        holder.wait()


def test_a_policy_across_two_nodes_agrees_with_one_worker(train, base, tmp_path):
    # A node at any address but 127.0.0.1 listens on every interface, so it must have none but loopback.
    with namespace() as (_, within), started_cluster(2, within=within) as cluster:
        cluster.add_node(2, "127.0.0.2", within)
        assert_agrees_with_one_worker(cluster, ["127.0.0.1", "127.0.0.2"], train, base, tmp_path)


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
