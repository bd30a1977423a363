# All weights of a 70B chat model, for six nodes of 8 GPUs of 80 GiB. Four nodes train. One holds two vLLM engines that
# run a step ahead, and one the reference and the reward model. This recipe has not been run.
# Start Ray on every node from vLLM's environment (docs/clusters.md). With `rollout.runtime_env` instead, the two sides
# may differ in NCCL, and then 141 GB of weights pass through host memory at every step.
model_name_or_path: meta-llama/Llama-3.1-70B-Instruct
reward_model_name_or_path: Skywork/Skywork-Reward-V2-Llama-3.1-8B
dataset_name: trl-lib/ultrafeedback-prompt
max_prompt_length: 1024
max_completion_length: 1024
missing_eos_penalty: 1.0
prompts_per_step: 256
num_generations: 4
learning_rate: 3.0e-7
max_steps: 300
max_staleness: 1
placement: separate
policy: {workers: 32, zero_stage: 3}
reference: {workers: 6, zero_stage: 3}
reward: {workers: 2}
rollout: {engine: vllm, tensor_parallel_size: 4, workers: 8, max_batch_size: 256}
