# Arithmetic word problems, a checked answer as the reward, and LoRA: one GPU, with no reference or reward worker.
# This recipe has not been run at this size.
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
use_peft: true
lora_target_modules: all-linear
dataset_name: openai/gsm8k
dataset_config: main
dataset_test_split: test
columns: {prompt: question}
prompt_template: "Question: {}\nWork it out, and end with '#### ' and the number.\nAnswer:"
reward_funcs: [rloom.rewards.gsm8k:gsm8k_reward]
max_completion_length: 384
prompts_per_step: 32
num_generations: 8
beta: 0.01
learning_rate: 1.0e-5
eval_steps: 50
