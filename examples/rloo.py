"""RLOO with a callback: python rloo.py MODEL prompts.jsonl OUTPUT

With `from trl import`, it runs on TRL.
"""

import sys

from datasets import load_dataset
from transformers import TrainerCallback

from rloom import RLOOConfig, RLOOTrainer


def variety(completions, **kwargs):
    return [float(len(set(completion.split()))) for completion in completions]


class StopAfterFourUpdates(TrainerCallback):
    """A callback that ends the run early."""

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step >= 4


model, data, output = sys.argv[1:]
dataset = load_dataset("json", data_files=data, split="train")
args = RLOOConfig(
    output_dir=output, learning_rate=1e-4, num_iterations=2, max_completion_length=16, max_steps=20, bf16=False
)
trainer = RLOOTrainer(model, variety, args, dataset, callbacks=[StopAfterFourUpdates()])
trainer.train()
print(trainer.state.global_step)
trainer.save_model(f"{output}/model")
