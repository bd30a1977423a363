# LoRA on a 1.5B chat model, for one GPU of 24 GiB, which the reward model shares. This recipe has not been run.
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
use_peft: true
lora_target_modules: all-linear
reward_model_name_or_path: OpenAssistant/reward-model-deberta-v3-large-v2
dataset_name: trl-lib/ultrafeedback-prompt
max_prompt_length: 256
max_completion_length: 256
missing_eos_penalty: 1.0
prompts_per_step: 32
num_generations: 4
learning_rate: 1.0e-5
max_steps: 300
