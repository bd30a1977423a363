# Anthropic's helpful and harmless dialogues: SFT on the chosen replies, a reward model, RLOO, and a comparison.
# For a node with several GPUs. This recipe has not been run at this size.
vars:
  model: Qwen/Qwen2.5-1.5B
  dialogues: Anthropic/hh-rlhf
  judge: OpenAssistant/reward-model-deberta-v3-large-v2  # its training data holds HH too

defaults:
  dataset_name: ${dialogues}
  dataset_test_split: test
  max_length: 1024
  max_completion_length: 256
  max_tokens_per_microbatch: 16384

stages:
  sft:
    model_name_or_path: ${model}
    batch_size: 128
    learning_rate: 1.0e-5
    warmup_steps: 50
  reward:
    model_name_or_path: ${sft}/final
    batch_size: 64
    learning_rate: 5.0e-6
    warmup_steps: 50
    center_rewards_coefficient: 0.01
  rloo:
    model_name_or_path: ${sft}/final
    reward_model_name_or_path: ${reward}/final
    missing_eos_penalty: 1.0
    prompts_per_step: 64
    num_generations: 4
    beta: 0.1
    learning_rate: 1.0e-6
    max_steps: 400
    eval_steps: 50
  evaluate:
    policies:
      sft: ${sft}/final
      rloo: ${rloo}/final
    max_rows: 1000
    reward_model_name_or_path: ${judge}
