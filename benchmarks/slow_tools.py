"""Time a GRPO step with slow tools, in rloom and in TRL. A tenth of the calls take 2 s, and the rest 10 ms.

    python -m benchmarks.slow_tools [--steps 5] [--trl-microbatch 8]

The policy is a tiny Qwen2, so that waiting is most of a step. Its weights make each turn a few words and a call.
"""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer, Qwen2Config, Qwen2ForCausalLM, TrainerCallback

from jobs import grpo
from rloom.allocator import keep_freed_memory
from rloom.installation import without_trackers
from rloom.rewards.lookup import find_function
from rloom.runs.reports import Callback, Report

with without_trackers():
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import qwen2_5_chat_template

_PROMPTS, _SAMPLES, _CALLS = 8, 8, 4
_WORDS = "I will now search the archive once more, since that may well hold what we need to answer this question:"
_CALL = '<tool_call>\n{"name": "search", "arguments": {}}\n</tool_call>'
_ENVIRONMENTS = """
import asyncio, random, time

class Plain:
    def reset(self, **row):
        self.calls = 0

    def search(self) -> str:
        "Search the archive."
        time.sleep(self._seconds())
        return "Nothing was found in this part of the archive."

    def _seconds(self):
        self.calls += 1  # rloom also runs the call of the last turn, and TRL does not
        return 0 if self.calls > CALLS else 2 if random.random() < 0.1 else 0.01

class Async(Plain):
    async def search(self) -> str:
        "Search the archive."
        await asyncio.sleep(self._seconds())
        return "Nothing was found in this part of the archive."
"""


class StepTimes(Callback):
    """The end of each step, and the tokens that it sampled."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.length = 0.0

    def on_step(self, report: Report) -> None:
        self.record(report.metrics)

    def record(self, metrics: dict[str, float]) -> None:
        assert metrics["tools/call_frequency"] >= _CALLS and not metrics["tools/failure_frequency"]
        self.ends.append(time.perf_counter())
        self.length = metrics["completions/mean_length"]

    def show(self, name: str) -> float:
        seconds = [end - start for start, end in itertools.pairwise(self.ends)]
        mean = statistics.mean(seconds)
        print(f"{name}: {mean:.1f} s a step ({min(seconds):.1f} to {max(seconds):.1f}), {self.length:.0f} tokens each")
        return mean


class TrlStepTimes(TrainerCallback):
    """Notes TRL's steps in a `StepTimes`."""

    def __init__(self, times: StepTimes) -> None:
        self._times = times

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" in logs:
            self._times.record(logs)


@torch.no_grad()
def save_policy(folder: Path, tokenizer_name: str) -> None:
    """Save a model in which each token names the next. Its layers do all their arithmetic, and add nothing."""
    texts = [_WORDS, qwen2_5_chat_template, _ENVIRONMENTS]
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name).train_new_from_iterator(texts, 1000)
    tokenizer.chat_template = qwen2_5_chat_template
    tokenizer.add_tokens([_CALL])
    chain = [*tokenizer.encode("\n"), *tokenizer.encode(_WORDS + _CALL), tokenizer.eos_token_id]
    chain = list(dict.fromkeys(chain))
    shape: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = Qwen2ForCausalLM(Qwen2Config(vocab_size=len(tokenizer), **shape))
    weights = dict(model.named_parameters())
    for name in (name for name in weights if name.endswith(("o_proj.weight", "down_proj.weight"))):
        weights[name].zero_()
    embeddings = torch.nn.functional.normalize(weights["model.embed_tokens.weight"][chain[:-1]])
    weights["lm_head.weight"][chain[1:]] = 4 * embeddings
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def noise(completions: list[Any], **_: Any) -> list[float]:
    """A reward under which no group is flat, so that no pass is skipped."""
    return [random.random() for _ in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=5, help="that are timed, after a first one")
    parser.add_argument("--kinds", nargs="+", choices=["Async", "Plain"], default=["Async", "Plain"])
    parser.add_argument("--trl-microbatch", type=int, default=8)
    parser.add_argument("--samplers", type=int, default=0, help="rloom's `rollout.workers`")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    rows = [{"prompt": [{"role": "user", "content": f"What does record {n} say?"}]} for n in range(1000)]
    settings: dict[str, Any] = {"max_steps": arguments.steps + 1, "num_generations": _SAMPLES, "learning_rate": 1e-9}
    settings |= {"max_tool_calling_iterations": _CALLS, "max_completion_length": 512, "save_strategy": "no"}
    settings |= {"gradient_checkpointing": False}

    with tempfile.TemporaryDirectory() as name:
        folder, policy = Path(name), f"{name}/policy"
        save_policy(Path(policy), arguments.tokenizer)
        (folder / "archive.py").write_text(f"CALLS = {_CALLS}{_ENVIRONMENTS}")
        for kind in arguments.kinds:
            ours, theirs, factory = StepTimes(), StepTimes(), f"{folder}/archive.py:{kind}"
            own = {"model_name_or_path": policy, "prompts_per_step": _PROMPTS, "environment_factory": factory}
            own |= {"output_dir": folder / kind, "rollout.workers": arguments.samplers}
            grpo.run(settings, own, train_dataset=rows, reward_funcs=[noise], callbacks=[ours])
            keep_freed_memory()
            config = GRPOConfig(
                **settings,
                output_dir=name,
                per_device_train_batch_size=arguments.trl_microbatch,
                gradient_accumulation_steps=_PROMPTS * _SAMPLES // arguments.trl_microbatch,
                use_cpu=not torch.cuda.is_available(),
                bf16=False,
                logging_steps=1,
                report_to="none",
                disable_tqdm=True,
            )
            data, environment = Dataset.from_list(rows), find_function(factory)
            callbacks = [TrlStepTimes(theirs)]
            GRPOTrainer(policy, noise, config, data, callbacks=callbacks, environment_factory=environment).train()
            print(f"{kind} tools. Ratio: {theirs.show('TRL') / ours.show('rloom'):.2f}")


if __name__ == "__main__":
    main()
