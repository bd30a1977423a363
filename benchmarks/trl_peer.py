"""TRL's RLOOTrainer on an rloom workload: the same models, prompts, precision, cores and allocator settings."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, TrainerCallback

from rloom.algorithms.rl.setup import prepare
from rloom.allocator import keep_freed_memory
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.installation import without_trackers
from rloom.models.packing import padded
from rloom.rewards.lookup import load_function
from rloom.rewards.spec import RewardModelSpec

with without_trackers():
    from trl import RLOOConfig, RLOOTrainer

_SAME_NAME = {
    "num_generations",
    "max_completion_length",
    "temperature",
    "top_p",
    "top_k",
    "beta",
    "epsilon",
    "learning_rate",
    "lr_scheduler_type",
    "max_grad_norm",
    "max_steps",
    "shuffle_dataset",
    "seed",
}


def model_reward(spec: RewardModelSpec, dtype: torch.dtype, microbatch: int) -> Callable[..., list[float]]:
    """TRL reads only a model's first logit, so a class's probability has to be a reward function."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    formatter = spec.formatter()
    model = AutoModelForSequenceClassification.from_pretrained(spec.model.base, dtype=dtype).to(device).eval()

    @torch.inference_mode()
    def reward(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
        lines = [formatter.encode(p, text, False).token_ids for p, text in zip(prompts, texts, strict=True)]
        scores = []
        for start in range(0, len(lines), microbatch):
            input_ids, mask = padded(lines[start : start + microbatch], device, model.config.pad_token_id or 0)
            logits = model(input_ids=input_ids, attention_mask=mask).logits.float()
            scores += (logits[:, 0] if spec.label is None else logits.softmax(-1)[:, spec.label]).tolist()
        return scores

    return reward


def _now() -> float:
    """The time once the GPU has done what it was given."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.time()


class StepLog(TrainerCallback):
    """TRL samples; then runs its passes without gradients and the reward, which count as scoring; and then trains."""

    def __init__(self, path: Path, completions: int) -> None:
        self._path, self._completions = path, completions
        self._started = time.time()
        self._ends: dict[str, float] = {}

    def on_train_begin(self, *arguments: Any, **_: Any) -> None:
        self._started = _now()

    def noting_end(self, phase: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*arguments: Any, **named: Any) -> Any:
            result, self._ends[phase] = work(*arguments, **named), _now()
            return result

        return noted

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" in logs:
            now, tokens = _now(), round(logs["completions/mean_length"] * self._completions)
            sampled, scored = self._ends["sample"], self._ends["score"]
            line = {"step_time": now - self._started, "completions/tokens": tokens, "sampled_at": sampled}
            line |= {name: logs[name] for name in ("num_tokens", "completions/max_length")}
            line |= {"time/sample": sampled - self._started, "time/score": scored - sampled}
            with self._path.open("a") as file:
                print(json.dumps(line | {"time/train": now - scored}), file=file)
            self._started = now


def main() -> None:
    parser = argparse.ArgumentParser()
    for flag in ("--config", "--max_steps", "--output_dir", "--microbatch"):
        parser.add_argument(flag, required=True)
    arguments = parser.parse_args()
    setup, data = prepare(load_config(RlooConfig, arguments.config, {"max_steps": arguments.max_steps}))
    config, microbatch = setup.config, int(arguments.microbatch)
    rewards = len(config.reward_funcs) + (setup.reward_model is not None)
    unmatched = config.use_peft or config.prompt_template or config.updates_per_step > 1
    unmatched = unmatched or config.model_fields_set & {"stop_token", "stop_token_id", "chat_template_kwargs", "optim"}
    if rewards != 1 or unmatched:
        parser.error("a workload must be plain full fine-tuning against one reward, with one update a step")

    cuda = torch.cuda.is_available()
    if cuda:
        # As in rloom's workers. cuDNN builds a plan for each new shape, and each decoding step has a new one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    else:
        keep_freed_memory()
    dtype = torch.bfloat16 if config.dtype == "bfloat16" or (config.dtype == "auto" and cuda) else torch.float32
    completions = config.prompts_per_step * config.num_generations
    settings = RLOOConfig(
        **config.model_dump(include=_SAME_NAME),
        output_dir=arguments.output_dir,
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=completions // microbatch,
        model_init_kwargs={"dtype": dtype},
        bf16=dtype == torch.bfloat16,
        use_cpu=not cuda,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,  # its default pads for cuDNN's sake
        disable_dropout=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    if setup.reward_model is None:
        reward = load_function(config.reward_funcs[0])
    else:
        reward = model_reward(setup.reward_model, dtype, microbatch)
    log = StepLog(Path(arguments.output_dir) / "metrics.jsonl", completions)
    trainer = RLOOTrainer(
        model=setup.policy.base,
        reward_funcs=log.noting_end("score", reward),
        args=settings,
        train_dataset=Dataset.from_list([{"prompt": prompt.content} for prompt in data.train.prompts]),
        callbacks=[log],
    )
    trainer._generate = log.noting_end("sample", trainer._generate)
    trainer.train()


if __name__ == "__main__":
    main()
