"""Held-out reward against wall time: a GRPO config run by rloom, and then by TRL's GRPOTrainer.

python -m benchmarks.grpo_against_trl RUN/config.yaml --trl-microbatch 8 [--key value ...]

The times count from the start of the first step, and include the evaluations after it.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback

from jobs import grpo
from rloom.algorithms.rl.setup import prepare
from rloom.allocator import keep_freed_memory
from rloom.config.flags import parse_flags
from rloom.config.grpo import GrpoConfig
from rloom.config.loading import load_config
from rloom.installation import without_trackers
from rloom.records import Prompt
from rloom.rewards.lookup import load_function
from rloom.runs.reports import Callback, Report

with without_trackers():
    from trl import GRPOConfig, GRPOTrainer

_SAME_NAME = {
    *("num_generations", "num_generations_eval", "max_completion_length", "temperature", "top_p", "top_k"),
    *("loss_type", "scale_rewards", "importance_sampling_level", "beta", "epsilon", "epsilon_high"),
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm"),
    *("max_steps", "eval_steps", "shuffle_dataset", "seed"),
}


class Curve:
    """The held-out rewards of one system, printed as they come."""

    def __init__(self, name: str) -> None:
        self._name, self._started = name, 0.0

    def start(self) -> None:
        self._started = time.time()

    def add(self, step: int, reward: float) -> None:
        print(f"{self._name}, step {step}: {reward:.3f} at {time.time() - self._started:.0f} s", flush=True)


class RloomEvaluations(Callback):
    def __init__(self) -> None:
        self._curve = Curve("rloom")

    def on_evaluation(self, report: Report) -> None:
        if report.step == 0:
            self._curve.start()
        self._curve.add(report.step, report.metrics["eval_reward"])


class TrlEvaluations(TrainerCallback):
    def __init__(self, last_step: int | None) -> None:
        self._curve, self._last_step = Curve("TRL"), last_step

    def on_train_begin(self, *arguments: Any, **_: Any) -> None:
        self._curve.start()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self._last_step:
            control.should_evaluate = control.should_training_stop = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "eval_reward" in logs:
            self._curve.add(state.global_step, logs["eval_reward"])


def run_trl(config: GrpoConfig, microbatch: int, last_step: int | None) -> None:
    setup, data = prepare(config)
    completions = config.prompts_per_step * config.num_generations
    if not torch.cuda.is_available():
        keep_freed_memory()
    settings = GRPOConfig(
        **config.model_dump(include=_SAME_NAME),
        output_dir=config.output_dir,
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=completions // microbatch,
        per_device_eval_batch_size=completions,
        eval_strategy="steps",
        model_init_kwargs={"dtype": config.dtype},
        bf16=config.dtype == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        disable_dropout=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(
        model=setup.policy.base,
        reward_funcs=[load_function(function) for function in config.reward_funcs],
        args=settings,
        train_dataset=_dataset(data.train.prompts),
        eval_dataset=_dataset(data.held_out.prompts),
        callbacks=[TrlEvaluations(last_step)],
    ).train()


def _dataset(prompts: Sequence[Prompt]) -> Dataset:
    return Dataset.from_list([prompt.columns | {"prompt": prompt.content} for prompt in prompts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", help="of a run with reward functions and held-out prompts")
    parser.add_argument("--trl-microbatch", type=int, default=8)
    parser.add_argument("--trl-last-step", type=int, help="stop TRL there, on the schedule of the whole run")
    parser.add_argument("--systems", nargs="+", choices=["rloom", "trl"], default=["rloom", "trl"])
    arguments, flags = parser.parse_known_args()
    overrides = parse_flags(GrpoConfig, flags, parser.prog, "")
    for system in arguments.systems:
        with tempfile.TemporaryDirectory() as folder:
            config = load_config(GrpoConfig, arguments.config, *overrides, {"output_dir": folder})
            if system == "rloom":
                grpo.run(config, callbacks=[RloomEvaluations()])
            else:
                keep_freed_memory()  # a new process inherits the setting for huge pages, as rloom's workers have it
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    pool.submit(run_trl, config, arguments.trl_microbatch, arguments.trl_last_step).result()


if __name__ == "__main__":
    main()
