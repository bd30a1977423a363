import json
import signal
import subprocess

import psutil
import pytest
import yaml

from tests.clusters import ROOT, logical_gpus, started_cluster
from tests.forking.server import PYTHON
from tests.jobs.interruptions import ADAM, assert_unharmed, column
from tests.oracles import saved

pytestmark = pytest.mark.ray


@logical_gpus
def test_a_run_outlives_a_node_and_then_its_coordinator(train, base, tmp_path):
    (tmp_path / "score.py").write_text("def score(completions):\n    return [t.count('o') for t in completions]\n")
    settings = ADAM | {"max_steps": 7, "beta": 0, "reward_model_name_or_path": None, "save_steps": 2}
    settings |= {"reward_funcs": f"{tmp_path}/score.py:score", "reward_func_workers": 1}
    config, folder = tmp_path / "config.yaml", tmp_path / "run"
    config.write_text(yaml.safe_dump(base | settings | {"policy": {"zero_stage": 3}, "recovery_timeout": 2}))

    def workers(file=folder / "workers.json"):
        return [worker["pid"] for worker in json.loads(file.read_text()) if worker["role"] == "policy"]

    with started_cluster(gpus=1) as cluster:
        cluster.add_loopback_node(1)
        sockets = [own for child in cluster.nodes[1].children(recursive=True) for own in child.net_connections()]
        assert {own.laddr.ip.removeprefix("::ffff:") for own in sockets} == {"127.0.0.1"}
        environment = cluster.environment | {"RAY_ADDRESS": f"127.0.0.1:{cluster.port}"}

        def run(*command):
            arguments = [*PYTHON, "-m", *map(str, command)]
            return subprocess.run(arguments, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)

        job = run("tests.jobs.doomed", config, folder, cluster.nodes[1].pid)
        assert job.returncode == -signal.SIGKILL, job.stdout + job.stderr
        assert (len(workers(tmp_path / "first-workers.json")), len(workers())) == (2, 1)
        assert "node lost" in column(folder, "kind", "recoveries.jsonl")
        assert (folder / "checkpoints/step-6").exists() and not (folder / "checkpoints/step-6/manifest.json").exists()
        pids = [worker["pid"] for worker in json.loads((folder / "workers.json").read_text())]
        assert psutil.wait_procs([own for own in psutil.process_iter() if own.pid in pids], timeout=30)[1] == []

        # It needs the one GPU that is left, so the dead job's reservation must have gone.
        job = run("jobs.rloo", "--config", config, "--output_dir", folder)
        assert job.returncode == 0, job.stdout + job.stderr
        assert "Resuming after step 4" in job.stdout
    start = saved(train(max_steps=1, learning_rate=0).folder / "final")
    assert_unharmed(folder, train(**settings).folder, start)
