"""Teach brevity with GRPO and LoRA: python grpo.py MODEL prompts.jsonl OUTPUT

With `from trl import`, it runs on TRL.
"""

import sys

from datasets import load_dataset
from peft import LoraConfig

from rloom import GRPOConfig, GRPOTrainer


def brevity(completions, **kwargs):
    return [-abs(20 - len(completion)) for completion in completions]


model, data, output = sys.argv[1:]
dataset = load_dataset("json", data_files=data, split="train")
args = GRPOConfig(
    output_dir=output, learning_rate=1e-4, num_generations=4, max_completion_length=16, max_steps=4, bf16=False
)
trainer = GRPOTrainer(
    model=model,
    reward_funcs=brevity,
    args=args,
    train_dataset=dataset,
    peft_config=LoraConfig(r=8, task_type="CAUSAL_LM"),
)
trainer.train()
print(trainer.state.global_step)
trainer.save_model(f"{output}/model")
