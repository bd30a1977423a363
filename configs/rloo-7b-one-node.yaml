# All weights of a 7B chat model, for 8 GPUs of 80 GiB. Each role has GPUs of its own, which are divided by the roles'
# work, and the policy's own workers sample. This recipe has not been run.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
reward_model_name_or_path: Skywork/Skywork-Reward-V2-Qwen3-4B
dataset_name: trl-lib/ultrafeedback-prompt
max_prompt_length: 1024
max_completion_length: 1024
missing_eos_penalty: 1.0
prompts_per_step: 128
num_generations: 4
learning_rate: 5.0e-7
max_steps: 300
placement: separate
