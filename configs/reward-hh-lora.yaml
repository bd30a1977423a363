# A LoRA reward model on Anthropic's HH preferences, for one GPU or more. This recipe has not been run.
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: Anthropic/hh-rlhf
dataset_test_split: test
reward_input: chat
max_length: 2048
use_peft: true
lora_target_modules: all-linear
batch_size: 64
learning_rate: 1.0e-4
warmup_steps: 50
center_rewards_coefficient: 0.01
eval_steps: 0.25
max_tokens_per_microbatch: 16384
