"""The examples of CONTRIBUTING.md, as they stand there."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rloom.algorithms.rl import objective
from rloom.data import layouts
from rloom.data.reader import Reader
from rloom.data.rows import RowCounts
from rloom.data.sources import dataset_part
from rloom.installation import PACKAGES
from tests import oracles, tiny
from tests.forking.server import PYTHON, python_path
from tests.training import train_step

ROOT = Path(__file__).parents[1]
EXAMPLES = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.DOTALL))


def defined_by(path, module=None):
    names = dict(vars(module)) if module else {}
    exec(EXAMPLES[path], names)
    return names


@pytest.mark.parametrize("budget", [4096, 12])
def test_a_new_loss_is_one_function(policy_of, files, monkeypatch, budget):
    for registry in (objective.LOSSES, objective.DIVISORS):  # so that the entry goes again
        monkeypatch.setitem(registry, "token_clip", None)
    defined_by("rloom/algorithms/rl/objective.py", objective)
    groups, scores = tiny.random_groups([(4, [5, 1, 7]), (6, [3, 8, 2])]), np.array([[1.0, 0, 3], [0.5, 2, -1]])

    model = AutoModelForCausalLM.from_pretrained(files.policy)
    samples = [(group.prompt.token_ids, completion.token_ids) for group in groups for completion in group.completions]
    advantages = (scores - (scores.sum(1, keepdims=True) - scores) / 2).flatten()
    start, old = oracles.weights(model), [oracles.token_logprobs(model, *sample).detach() for sample in samples]
    optimizer, clipped = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        for sample, before, advantage in zip(samples, old, advantages, strict=True):
            ratio = (oracles.token_logprobs(model, *sample) - before).exp()
            is_clipped = ratio > 1.2 if advantage > 0 else ratio < 0.8
            (-advantage * ratio[~is_clipped].sum() / len(samples)).backward()
            clipped += is_clipped.tolist()
        optimizer.step()
    assert 0 < sum(clipped) < len(clipped)

    policy = policy_of(loss_type="token_clip", beta=0, num_iterations=3, max_tokens_per_microbatch=budget)
    train_step(policy, groups, scores)
    moved = oracles.weights(policy.runner.model.model) - start
    assert oracles.relative_error(moved, oracles.weights(model) - start) < 1e-4


@pytest.mark.ray
def test_a_new_command_is_one_folder_and_one_entry(forking, files, tmp_path):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package)
    (tmp_path / "rloom/algorithms/dft").mkdir()
    (tmp_path / "rloom/algorithms/dft/__init__.py").touch()
    for path in (path for path in EXAMPLES if "/dft/" in path):
        (tmp_path / path).write_text(EXAMPLES[path])
    table, (imported, entry) = tmp_path / "jobs/commands.py", EXAMPLES["jobs/commands.py"].split("\n\n")
    table.write_text(table.read_text().replace("_TABLE = [", f"{imported}\n_TABLE = [{entry},"))

    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "the film was", "completion": " very good"}])
    flags = f"--model_name_or_path {files.policy} --dataset_name {rows} --max_steps 1 --output_dir run --optim sgd"
    flags += " --learning_rate 1 --lr_scheduler_type constant --max_grad_norm 0"
    (tmp_path / "thrice.py").write_text(
        "import sys; from jobs.cli import main; "
        "sys.exit(any(main([*before, *sys.argv[1:]]) for before in (['check'], ['plan'], [])))"
    )
    command = [*PYTHON, "-m", "thrice", "dft", *flags.split()]
    environment = os.environ | {"PYTHONPATH": python_path(tmp_path)}
    job = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stdout + job.stderr
    assert "was⟦ very good</s>⟧" in job.stdout and "The job fits." in job.stdout
    assert "Dynamic fine-tuning" in (tmp_path / "run/report.html").read_text("utf-8")

    model, tokenizer = AutoModelForCausalLM.from_pretrained(files.policy), tiny.word_tokenizer()
    ids = [*tokenizer.encode("the film was very good"), tiny.EOS]
    (-oracles.token_logprobs(model, ids[:4], ids[4:]).exp().mean()).backward()  # p d(log p) = dp
    moved = oracles.weights(model) - oracles.weights(AutoModelForCausalLM.from_pretrained(tmp_path / "run/final"))
    assert oracles.relative_error(moved, oracles.gradient(model)) < 1e-4


def test_a_new_reward_takes_text_and_conversations():
    distinct_words = defined_by("rloom/rewards/variety.py")["distinct_words"]
    assert distinct_words(["a b a b", [{"role": "assistant", "content": "a b"}], " "], prompts=[]) == [0.5, 1, None]


def test_a_new_layout_reads_its_columns():
    layout = defined_by("rloom/data/layouts.py", layouts)["winners_and_losers"]
    rows = dataset_part([{"prompt": "Tea?", "winner": "Yes.", "loser": "No."}], "rows")
    [example] = Reader([layout], {}, "", keeps_rows=False).read([rows], RowCounts())
    assert (example.prompt, example.responses) == ("Tea?", ["Yes.", "No."])
    assert example.scores[0] > example.scores[1]
