# GRPO with a calculator, on arithmetic word problems. This recipe has not been run at this size.
#
#   rloom grpo --config grpo-calculator

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: openai/gsm8k
dataset_config: main
dataset_test_split: test
columns: {instruction: question}
prompt_template: "{}\n\nUse the calculator for each step, and put the final answer in \\boxed{ }."
tools: [rloom.episodes.examples:calculator]
max_tool_calling_iterations: 8
reward_funcs: [rloom.rewards.gsm8k:gsm8k_reward]
prompts_per_step: 64
max_completion_length: 1024
lr_scheduler_type: constant
max_steps: 300
eval_steps: 25
