"""Train a reward model: python reward.py MODEL pairs.jsonl OUTPUT

With `from trl import`, it runs on TRL.
"""

import sys

from datasets import load_dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

from rloom import RewardConfig, RewardTrainer

name, data, output = sys.argv[1:]
set_seed(0)
model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)
dataset = load_dataset("json", data_files=data, split="train").train_test_split(test_size=0.25, seed=0)
args = RewardConfig(
    output_dir=output,
    per_device_train_batch_size=4,
    center_rewards_coefficient=0.01,
    eval_strategy="epoch",
    train_sampling_strategy="sequential",
    bf16=False,
)
trainer = RewardTrainer(
    model=model,
    args=args,
    train_dataset=dataset["train"],
    eval_dataset=dataset["test"],
    processing_class=AutoTokenizer.from_pretrained(name),
)
trainer.train()
print(trainer.evaluate()["eval_loss"])
model.save_pretrained(f"{output}/model")
