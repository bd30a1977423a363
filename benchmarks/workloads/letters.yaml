# Prompts of about 235 tokens and short answers, for timing. The letters are model-written. Run from the project's root.
model_name_or_path: distilbert/distilgpt2
dataset_name: benchmarks/workloads/letters.jsonl
reward_model_name_or_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
reward_label: POSITIVE
prompts_per_step: 4
num_generations: 4
max_completion_length: 32
beta: 0.02
lr_scheduler_type: constant
max_steps: 4
shuffle_dataset: false
dtype: float32
gradient_checkpointing: false
seed: 0
