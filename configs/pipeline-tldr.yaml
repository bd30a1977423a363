# TL;DR summaries with Pythia-1B: SFT, a reward model, RLOO, and a comparison with the posts' own summaries.
# For a node with several GPUs. This recipe has not been run at this size.
vars:
  model: EleutherAI/pythia-1b-deduped
  summaries: trl-lib/tldr  # prompt, completion
  comparisons: trl-lib/tldr-preference  # prompt, chosen, rejected
  judge: OpenAssistant/reward-model-deberta-v3-large-v2

defaults:
  dataset_name: ${summaries}
  dataset_test_split: validation
  max_prompt_length: 512
  max_completion_length: 53
  temperature: 0.7
  max_tokens_per_microbatch: 16384

stages:
  sft:
    model_name_or_path: ${model}
    batch_size: 128
    learning_rate: 3.0e-6
    lr_scheduler_type: cosine
  reward:
    model_name_or_path: ${sft}/final
    dataset_name: ${comparisons}
    batch_size: 64
    learning_rate: 3.0e-6
    lr_scheduler_type: cosine
    center_rewards_coefficient: 0.01
  rloo:
    model_name_or_path: ${sft}/final
    reward_model_name_or_path: ${reward}/final
    missing_eos_penalty: 1.0
    prompts_per_step: 128
    num_generations: 4
    beta: 0.03
    learning_rate: 3.0e-6
    max_steps: 500
    eval_steps: 50
  evaluate:
    policies:
      sft: ${sft}/final
      rloo: ${rloo}/final
    dataset_test_split: test
    max_rows: 1000
    temperature: 0
    reward_model_name_or_path: ${judge}
