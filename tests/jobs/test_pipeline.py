import json
from pathlib import Path

import pytest
import yaml

from jobs import pipeline
from tests import tiny

pytestmark = pytest.mark.ray


def test_the_whole_loop_makes_a_better_policy_and_a_change_redoes_only_what_follows_it(cluster, files, tmp_path):
    pairs = [row | {"chosen": " good", "rejected": " bad"} for row in tiny.prompt_rows(64)]
    both = [{"prompt": row["prompt"], "completion": row[side]} for row in pairs for side in ("chosen", "rejected")]
    data = {
        "pairs": tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs),
        "both": tiny.write_jsonl(tmp_path / "both.jsonl", both),
    }
    (tmp_path / "judge.py").write_text("def good(completions):\n    return [text == ' good' for text in completions]\n")
    stages = {
        "sft": {
            "model_name_or_path": files.policy,
            "dataset_name": "${both}",
            "batch_size": 128,
            "learning_rate": 0.02,
        },
        "reward": {"model_name_or_path": "${sft}/final", "learning_rate": 0.003},
        "rloo": {
            "model_name_or_path": "${sft}/final",
            "reward_model_name_or_path": "${reward}/final",
            "use_peft": True,
        },
        "evaluate": {
            "policies": {"sft": "${sft}/final", "rloo": "${rloo}/final"},
            "reward_funcs": f"{tmp_path}/judge.py:good",
        },
    }
    stages["rloo"] |= {"learning_rate": 0.01, "lora_target_modules": "all-linear", "num_generations": 4}
    defaults = {"dataset_name": "${pairs}", "max_steps": 30, "max_completion_length": 3, "reward_func_workers": 1}
    file = {"output_dir": str(tmp_path / "run"), "vars": data, "defaults": defaults, "stages": stages}
    (tmp_path / "pipeline.yaml").write_text(yaml.safe_dump(file, sort_keys=False))

    first = pipeline.run(tmp_path / "pipeline.yaml").summary["stages"]
    summary = json.loads((tmp_path / "run/evaluate/summary.json").read_text())
    assert (summary["comparisons"][0]["system"], summary["comparisons"][0]["verdict"]) == ("rloo", "better")
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert all(part in page for part in ("Is it overfitting?", "Is it gaming the reward?", "Is rloo better than sft?"))

    second = pipeline.run(tmp_path / "pipeline.yaml", {"evaluate.seed": 1, "policy.workers": 1}).summary["stages"]
    assert [name for name, stage in second.items() if not stage["skipped"]] == ["evaluate"]
    assert (tmp_path / "run/evaluate").resolve() == Path(second["evaluate"]["folder"])
    assert json.loads(Path(first["evaluate"]["folder"], "summary.json").read_text()) == summary
