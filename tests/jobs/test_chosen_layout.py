import json
import os
import subprocess

import pytest
import yaml

from jobs import plan
from rloom.config.loading import load_config, merged_settings
from rloom.config.rloo import RlooConfig
from tests.clusters import ROOT, logical_gpus
from tests.forking.server import PYTHON, python_path

MEBIBYTES = 81920


@pytest.mark.ray
@logical_gpus
def test_a_real_job_takes_the_layout_and_the_sizes_that_rloom_plan_shows(forking, base, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {MEBIBYTES}, 8.0, NVIDIA A100-SXM4-80GB\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "rewards.py").write_text("def length(completions, **_):\n    return [len(c) for c in completions]\n")
    settings = base | {"reward_model_name_or_path": None, "reward_funcs": f"{tmp_path}/rewards.py:length"}
    settings |= {"prompts_per_step": 5, "num_generations": 256, "reward_func_workers": 1, "max_steps": 1}
    settings |= {"max_length": 20, "output_dir": str(tmp_path / "run")}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(settings))
    planned = plan.run("rloo", {"gpus_per_node": 2, "gpu": "A100"}, settings)
    assert planned.config.placement == "colocated"  # the usual layout would keep the two roles apart

    environment = {key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "GLOO_"))}
    environment |= {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": python_path(ROOT)}
    command = [*PYTHON, "-m", "tests.jobs.fitted_job", tmp_path / "job.yaml", str(MEBIBYTES)]
    job = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=280)
    assert job.returncode == 0, job.stdout + job.stderr

    resolved = merged_settings(RlooConfig, load_config(RlooConfig, tmp_path / "run/config.yaml"))
    expected = planned.sizes | {"placement": "colocated", "policy.workers": 2, "reference.workers": 2}
    assert {key: resolved[key] for key in expected} == expected
    assert resolved["rollout.max_batch_size"] == 512
    workers = json.loads((tmp_path / "run/workers.json").read_text())
    assert len({worker["device"] for worker in workers if worker["role"] == "policy"}) == 2
