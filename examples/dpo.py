"""Train on preferences with DPO: python dpo.py MODEL pairs.jsonl OUTPUT

With `from trl import`, it runs on TRL.
"""

import sys

from datasets import load_dataset

from rloom import DPOConfig, DPOTrainer

model, data, output = sys.argv[1:]
dataset = load_dataset("json", data_files=data, split="train").train_test_split(test_size=0.25, seed=0)
args = DPOConfig(
    output_dir=output,
    learning_rate=1e-4,
    lr_scheduler_type="cosine_with_min_lr",
    lr_scheduler_kwargs={"min_lr_rate": 0.1},
    per_device_train_batch_size=4,
    train_sampling_strategy="sequential",
    bf16=False,
)
trainer = DPOTrainer(model=model, args=args, train_dataset=dataset["train"], eval_dataset=dataset["test"])
trainer.train()
print(trainer.evaluate()["eval_loss"])
trainer.save_model(f"{output}/model")
