# Dr. GRPO (Liu et al. 2025): a constant divisor and unscaled advantages, which favour neither length nor easy prompts.
#
#   rloom grpo --config grpo-dr-grpo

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

loss_type: dr_grpo
scale_rewards: none
