"""The benchmarks' commands run to their result, with tiny models and at their smallest size. No time is judged."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests import agents, manual, preferences, tiny
from tests.forking import server

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("forking")]

ROOT = Path(__file__).parents[2]
NUMBER = r"\d+\.\d+"
PAIRS = "--model_name_or_path {policy} --dataset_name {pairs} --eval_dataset_name {pairs} --max_steps 2 --batch_size 2"
# The flags that make each benchmark small, and the line that gives its result.
SHORT = {
    "coordinator": ("--ranks 4 --tokens 8", r"Simulation\n +4 ranks"),
    "decoding": ("--samples 2 --steps 1 --survivor-at 8", f"the survivor takes {NUMBER}x that"),
    "flat_groups": ("--model {policy} --steps 2", f"ratio: {NUMBER}"),
    "learning": ("--seeds 0", f"mean: first step {NUMBER}, last five {NUMBER}"),
    "long_report": ("{run} --steps 20", f"first screen {NUMBER} s"),
    "packed_pass": ("--shapes short --repeats 1", f"short( +{NUMBER}){{3}}"),
    "reading": ("--rows 50 --model {policy}", "50 rows, .* microseconds a row"),
}
# These start several jobs, which takes about a minute even at this size.
LONG = {
    "against_trl": ("--trl-microbatch 4 --scale 2", f"rloom is {NUMBER}x as fast as the best of TRL"),
    "chaos": ("--kills 1", "1 kills, and the run agrees with an unbroken one"),
    "grpo_against_trl": ("{grpo} --trl-microbatch 4", f"(?s)rloom, step 2: {NUMBER}.*TRL, step 2: {NUMBER}"),
    "overlap": ("--workers 4 --completions 16 --steps 1 --seconds 0.1 --speed 2000", "Simulation: 4 stand-in workers"),
    "reward_against_trl": (f"{PAIRS} --max_length 32 --trl-accumulation 2", f"rloom is {NUMBER}x as fast"),
    "slow_tools": ("--steps 1 --kinds Async --tokenizer {agent}", f"Async tools. Ratio: {NUMBER}"),
}
# The manual's commands, and one for each benchmark that it names only in prose.
COMMANDS = [line.removeprefix("python -m benchmarks.") for line in manual.commands("benchmark")]
COMMANDS += sorted((SHORT | LONG).keys() - {command.split()[0] for command in COMMANDS})


@pytest.fixture(scope="module")
def inputs(base, files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workloads")
    (folder / "rewards.py").write_text("def total(completion_ids, **_):\n    return [sum(x) for x in completion_ids]")
    rloo = base | {"reward_model_name_or_path": None, "reward_funcs": [f"{folder}/rewards.py:total"]}
    del rloo["optim"]  # TRL's side of a comparison has AdamW
    configs = {"rloo": rloo, "grpo": rloo | {"eval_dataset_name": files.prompts, "eval_steps": 2}}
    for name, config in configs.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    run = shutil.copytree(ROOT / "tests/fixtures/released/rloo/unbroken", folder / "run")
    shutil.copy(folder / "rloo.yaml", run / "config.yaml")
    return {name: folder / f"{name}.yaml" for name in configs} | {
        "run": run,
        "policy": files.policy,
        "agent": agents.save_policy(folder / "agent", [" good"]),
        "pairs": tiny.write_jsonl(folder / "pairs.jsonl", preferences.PAIRS),
    }


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[:24])
def test_a_benchmark_prints_its_result(inputs, monkeypatch, command):
    module, *flags = shlex.split(re.sub(r"\S+\.yaml", "{rloo}", command))
    small, result = (SHORT | LONG)[module]
    flags = [word.format(**inputs) for word in (*flags, *small.split())]
    if module in LONG and not os.environ.get("RLOOM_TEST_BENCHMARKS"):
        pytest.skip("takes a minute: set RLOOM_TEST_BENCHMARKS=1")
    if module == "long_report" and not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    # One measures the memory of its child processes, and the other needs workers without torch.
    if module in ("against_trl", "overlap"):
        monkeypatch.delenv(server.VARIABLE, raising=False)
    line = [*server.PYTHON, "-m", f"benchmarks.{module}", *flags]
    job = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert job.returncode == 0, job.stdout + job.stderr
    assert re.search(result, job.stdout), job.stdout
