# GSPO (Zheng et al. 2025): one ratio for each completion, the geometric mean of its tokens', clipped narrowly.
#
#   rloom grpo --config grpo-gspo

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: openai/gsm8k
dataset_config: main
dataset_test_split: test
columns: {instruction: question}
prompt_template: "{}\n\nReason step by step, and put the final answer in \\boxed{ }."
reward_funcs: [rloom.rewards.gsm8k:gsm8k_reward]
prompts_per_step: 64
max_completion_length: 1024
lr_scheduler_type: constant
warmup_steps: 10
max_steps: 300
eval_steps: 25

loss_type: grpo
importance_sampling_level: sequence
epsilon: 3.0e-4
epsilon_high: 4.0e-4
num_mini_batches: 4
