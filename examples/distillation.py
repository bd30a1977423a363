"""Distil: python distillation.py STUDENT TEACHER prompts.jsonl OUTPUT

With `from trl import`, it runs on TRL.
"""

import sys

from datasets import load_dataset

from rloom import DistillationConfig, DistillationTrainer

student, teacher, data, output = sys.argv[1:]
dataset = load_dataset("json", data_files=data, split="train")
args = DistillationConfig(output_dir=output, learning_rate=1e-4, max_completion_length=16, max_steps=4, bf16=False)
trainer = DistillationTrainer(model=student, teacher_model=teacher, args=args, train_dataset=dataset)
trainer.train()
print(trainer.state.global_step)
trainer.save_model(f"{output}/model")
