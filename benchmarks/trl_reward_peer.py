"""TRL's RewardTrainer or DPOTrainer on rloom's flags: the same model, pairs, precision, cores and allocator."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset

from benchmarks.reward_against_trl import ACCURACIES
from rloom.allocator import keep_freed_memory
from rloom.config.dpo import DpoConfig
from rloom.config.flags import parse_flags
from rloom.config.loading import load_config
from rloom.config.reward import RewardConfig
from rloom.config.schema import SupervisedConfig
from rloom.data.files import json_rows
from rloom.data.rows import Row
from rloom.installation import without_trackers

with without_trackers():
    import trl

_JOBS: dict[str, tuple[type[SupervisedConfig], Any, Any]] = {
    "reward": (RewardConfig, trl.RewardConfig, trl.RewardTrainer),
    "dpo": (DpoConfig, trl.DPOConfig, trl.DPOTrainer),
}
_SAME_NAME = {
    "output_dir",
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "weight_decay",
    "max_grad_norm",
    "num_train_epochs",
    "max_length",
    "center_rewards_coefficient",
    "beta",
    "loss_type",
    "optim",
    "seed",
}


def pairs(name: object) -> Dataset:
    return Dataset.from_list([row.values for row in json_rows(Path(str(name))) if isinstance(row, Row)])


def main() -> None:
    job, parts, *flags = sys.argv[1:]
    schema, trl_config, trl_trainer = _JOBS[job]
    config = load_config(schema, *parse_flags(schema, flags, "trl_reward_peer", ""))
    if config.use_peft or config.batch_size % int(parts):
        sys.exit("A workload must be full fine-tuning, and its batch must divide into the parts.")
    cuda = torch.cuda.is_available()
    if not cuda:
        keep_freed_memory()
    dtype = torch.bfloat16 if config.dtype == "bfloat16" or (config.dtype == "auto" and cuda) else torch.float32
    settings = trl_config(
        **config.model_dump(include=_SAME_NAME),
        max_steps=config.max_steps or -1,
        per_device_train_batch_size=config.batch_size // int(parts),
        gradient_accumulation_steps=int(parts),
        model_init_kwargs={"dtype": dtype},
        bf16=dtype == torch.bfloat16,
        use_cpu=not cuda,
        gradient_checkpointing=cuda if config.gradient_checkpointing is None else config.gradient_checkpointing,
        save_strategy="no",
        report_to="none",
    )
    held_out = pairs(config.eval_dataset_name) if config.eval_dataset_name else None
    trainer = trl_trainer(
        config.model_name_or_path, args=settings, train_dataset=pairs(config.dataset_name), eval_dataset=held_out
    )
    result = trainer.train()
    summary = {
        "train_time": result.metrics["train_runtime"],
        "steps": result.global_step,
        "rows_used": len(trainer.train_dataset),
    }
    if held_out is not None:
        trainer.evaluate()
        summary |= {key: value for key, value in trainer.state.log_history[-1].items() if key in ACCURACIES}
    (Path(settings.output_dir) / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main()
