"""Fine-tune a model on conversations: python sft.py MODEL chats.jsonl OUTPUT

With `from trl import`, it runs on TRL.
"""

import sys

from datasets import load_dataset

from rloom import SFTConfig, SFTTrainer

model, data, output = sys.argv[1:]
dataset = load_dataset("json", data_files=data, split="train")
args = SFTConfig(
    output_dir=output,
    learning_rate=1e-4,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    warmup_steps=0.1,
    train_sampling_strategy="sequential",
    bf16=False,
)
trainer = SFTTrainer(model=model, args=args, train_dataset=dataset)
trainer.train()
trainer.save_model(f"{output}/model")
