# All weights of a 7B chat model, for two nodes of 8 GPUs of 80 GiB. One node trains. The other holds the reference, the
# reward model, and samplers that run a step ahead. This recipe has not been run.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
reward_model_name_or_path: Skywork/Skywork-Reward-V2-Qwen3-4B
dataset_name: trl-lib/ultrafeedback-prompt
max_prompt_length: 1024
max_completion_length: 1024
missing_eos_penalty: 1.0
prompts_per_step: 192
num_generations: 4
learning_rate: 5.0e-7
max_steps: 300
max_staleness: 1
placement: separate
policy: {workers: 8, zero_stage: 2}
reference: {workers: 2}
reward: {workers: 1}
rollout: {workers: 5}
