# DAPO (Yu et al. 2025): a mean over tokens, a higher upper clip, dynamic sampling and a soft length penalty.
#
#   rloom grpo --config grpo-dapo

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: openai/gsm8k
dataset_config: main
dataset_test_split: test
columns: {instruction: question}
prompt_template: "{}\n\nReason step by step, and put the final answer in \\boxed{ }."
reward_funcs:
  - rloom.rewards.gsm8k:gsm8k_reward
  - {name: "trl.rewards:get_soft_overlong_punishment", kwargs: {max_completion_len: 1024, soft_punish_cache: 256}}
prompts_per_step: 64
max_completion_length: 1024
lr_scheduler_type: constant
warmup_steps: 10
max_steps: 300
eval_steps: 25

num_generations: 16
loss_type: dapo
epsilon_high: 0.28
num_mini_batches: 4
dynamic_sampling: true
mask_truncated_completions: true
