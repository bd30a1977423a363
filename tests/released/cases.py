"""The runs that release 4b02cc4 made for `tests/fixtures/released`, and how to repeat them."""

import json
import shutil
from pathlib import Path

from jobs import evaluate, reward, rloo, sample, sft
from rloom.config.inference import EvaluateConfig, SampleConfig, ScoreConfig
from rloom.config.reward import RewardConfig
from rloom.config.rloo import RlooConfig
from rloom.config.sft import SftConfig
from rloom.runs.reports import Callback
from tests import tiny

FIXTURES = Path(__file__).parents[1] / "fixtures/released"
MODELS = FIXTURES.parent / "checkpoint-v1"
HERE = "$WORKSPACE"  # in settings and stored files, the folder that `lay_out` fills

_LEAST = {"model_name_or_path": "org/model"}
_REWARD = {"reward_model_name_or_path": "org/reward"}
# Each command's config class, and the least that it must be told.
SCHEMAS = {
    "rloo": (RlooConfig, _LEAST | _REWARD),
    "reward": (RewardConfig, _LEAST),
    "sft": (SftConfig, _LEAST),
    "score": (ScoreConfig, _REWARD),
    "sample": (SampleConfig, _REWARD),
    "evaluate": (EvaluateConfig, _REWARD),
}

_POLICY = {"model_name_or_path": f"{HERE}/policy", "seed": 1}
_PROMPTS = {"dataset_name": f"{HERE}/prompts.jsonl", "policy.workers": 1}
_ADAM = {"learning_rate": 2e-3, "lr_scheduler_type": "cosine", "warmup_steps": 1, "weight_decay": 0.1}
_ADAM |= {"max_grad_norm": 0.1, "max_steps": 6, "eval_steps": 2}
_LORA = {"use_peft": True, "lora_r": 2, "lora_target_modules": "all-linear"}
STOPPED_AFTER = 3  # steps, or batches

# With 26 prompts a step, `never_ending` is due at step 5, but only if the steps before the stop are remembered.
_RLOO = {
    "reward_model_name_or_path": f"{HERE}/reward",
    "reward_funcs": [f"{HERE}/functions.py:variety"],
    "reward_weights": [2.0, 0.5],
    "eval_reward_funcs": [f"{HERE}/functions.py:letters"],
    "eval_dataset_size": 4,
    "prompts_per_step": 26,
    "max_completion_length": 4,
    "missing_eos_penalty": 0.25,
    "beta": 0.5,
    "target_kl": 0.01,
    "target_kl_gain": 1.0,
    "reference.workers": 1,
    "reward.workers": 1,
    "reward_func_workers": 1,
}
_RLOO_AHEAD = {
    "reward_funcs": [f"{HERE}/functions.py:variety", f"{HERE}/functions.py:letters"],
    "prompt_template": "user {} assistant",
    "prompts_per_step": 4,
    "num_generations": 4,
    "max_completion_length": 8,
    "stop_token_id": [3, 4, 5],
    "temperature": 0.8,
    "num_iterations": 2,
    "num_mini_batches": 2,
    "epsilon": 0.05,
    "epsilon_high": 0.1,
    "importance_cap": 1.1,
    "max_staleness": 1,
    "mask_truncated_completions": True,
    "normalize_advantages": True,
    "optim": "sgd",
    "learning_rate": 0.002,
    "max_grad_norm": 0,
    "max_steps": 4,
    "trace": True,
    "rollout.workers": 1,
    "reward_func_workers": 1,
}
_SFT = {
    "dataset_name": f"{HERE}/conversations.jsonl",
    "chat_template_path": f"{HERE}/chat.jinja",
    "eval_dataset_size": 3,
    "batch_size": 4,
    "policy.workers": 1,
}
_RANKING = {
    "dataset_name": f"{HERE}/pairs.jsonl",
    "compute_metrics": f"{HERE}/functions.py:clear_wins",
    "center_rewards_coefficient": 0.1,
    "batch_size": 4,
    "reward.workers": 1,
}
_BATCHES = _PROMPTS | {"max_rows": 8, "max_completion_length": 6, "seed": 1}
_SAMPLE = {
    "reward_funcs": [f"{HERE}/functions.py:letters"],
    "reward_func_workers": 1,
    "keep_top": 2,
    "write_pairs": True,
    "write_apo": True,
    "batch_size": 2,
}
_EVALUATE = {
    "policies": {"before": f"{HERE}/policy", "after": f"{HERE}/tuned"},
    "reward_model_name_or_path": f"{HERE}/reward",
    "reward.workers": 1,
    "batch_size": 4,
}
RUNS = {
    "rloo": (rloo, _POLICY | _PROMPTS | _ADAM | _RLOO),
    "rloo-ahead": (rloo, _POLICY | _PROMPTS | _LORA | _RLOO_AHEAD),
    "sft": (sft, _POLICY | _ADAM | _LORA | _SFT),
    "reward": (reward, _POLICY | _ADAM | _RANKING),
    "sample": (sample, _POLICY | _BATCHES | _SAMPLE),
    "evaluate": (evaluate, _BATCHES | _EVALUATE),
}

_STAGES = {
    "reviews": {"function": "rloom.pipeline.makers:toy_reviews", "kwargs": {"both_sides": True, "held_out": True}},
    "openings": {
        "function": "rloom.pipeline.makers:openings",
        "dataset_name": "${reviews}/results.jsonl",
        "kwargs": {"columns": ["prompt"], "words": 2, "distinct": True},
    },
    "short": {
        "function": f"{HERE}/functions.py:short_ones",
        "dataset_name": "${openings}/results.jsonl",
        "kwargs": {"most": 8},
    },
}
PIPELINE = {
    "output_dir": f"{HERE}/pipeline",
    "stages": {name: {"command": "prepare"} | stage for name, stage in _STAGES.items()},
}


class Recorder(Callback):
    def __init__(self):
        self.steps, self.evaluations = [], []

    def on_step(self, report):
        self.steps.append(report)

    def on_evaluation(self, report):
        self.evaluations.append(report)


def stored(path):
    return json.loads((FIXTURES / path).read_text("utf-8"))


def lay_out(workspace):
    """Copy the models, the data and the functions into a folder."""
    shutil.copytree(FIXTURES / "inputs", workspace, dirs_exist_ok=True)
    for name, source in {"policy": "policy", "reward": "reward", "tuned": "policy"}.items():
        shutil.copytree(MODELS / source, workspace / name)
    shutil.copy(MODELS / "unbroken/final/model.safetensors", workspace / "tuned")
    return workspace


def located(settings, workspace):
    return json.loads(json.dumps(settings).replace(HERE, str(workspace)))


def copy_stopped(name, workspace):
    """The folder of a run that the release stopped half way."""
    folder = shutil.copytree(FIXTURES / name / "stopped", workspace / "run")
    config = folder / "config.yaml"
    config.write_text(config.read_text("utf-8").replace(HERE, str(workspace)), "utf-8")
    return folder


def run(name, workspace, folder, *callbacks, **changes):
    job, settings = RUNS[name]
    # From a file, these rows would have its path in eval_scores.jsonl, whose checksum is in the checkpoint.
    data = {"eval_dataset": tiny.read_jsonl(workspace / "held_out_pairs.jsonl")} if job is reward else {}
    return job.run(located(settings, workspace), {"output_dir": str(folder)}, changes, callbacks=callbacks, **data)
