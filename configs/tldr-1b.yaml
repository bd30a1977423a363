# TL;DR summaries with Pythia-1B, for a node with several GPUs. This recipe has not been run.
model_name_or_path: cleanrl/EleutherAI_pythia-1b-deduped__sft__tldr
tokenizer_name_or_path: EleutherAI/pythia-1b-deduped
reward_model_name_or_path: cleanrl/EleutherAI_pythia-1b-deduped__reward__tldr
reward_append_eos: true
dataset_name: trl-lib/tldr
dataset_test_split: validation
max_prompt_length: 512
max_completion_length: 53
missing_eos_penalty: 1.0
temperature: 0.7
prompts_per_step: 128
num_generations: 4
beta: 0.03
learning_rate: 3.0e-6
max_steps: 500
eval_steps: 50
