# After ScaleRL (Khatri et al. 2025): CISPO on stale samples, scaled over the batch, without flat or mastered prompts.
#
#   rloom grpo --config grpo-scalerl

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

num_generations: 16
loss_type: cispo
scale_rewards: batch
dynamic_sampling: true
max_sampling_rounds: 1
retire_pass_rate: 0.9
max_staleness: 1
rollout: {workers: 1}
