# SFT, DPO, GRPO and an evaluation on made-up reviews, for a laptop: rloom pipeline --config pipeline-sft-dpo-grpo
# For your own task, replace the three `prepare` stages by your files, and the reward by yours.
vars:
  model: distilbert/distilgpt2
  reward_model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE

defaults:
  seed: 0
  max_completion_length: 8
  reward_model_name_or_path: ${reward_model}
  reward_label: ${label}

stages:
  reviews: {command: prepare, function: "rloom.pipeline.makers:toy_reviews", kwargs: {both_sides: true}}
  pairs: {command: prepare, function: "rloom.pipeline.makers:toy_reviews"}
  held_out: {command: prepare, function: "rloom.pipeline.makers:toy_reviews", kwargs: {held_out: true}}
  sft:
    model_name_or_path: ${model}
    dataset_name: ${reviews}/results.jsonl
    batch_size: 16
    learning_rate: 1.0e-4
  dpo:
    model_name_or_path: ${sft}/final
    dataset_name: ${pairs}/results.jsonl
    eval_dataset_name: ${held_out}/results.jsonl
    learning_rate: 2.0e-6
    num_print_samples: 0
  grpo:
    model_name_or_path: ${dpo}/final
    dataset_name: ${pairs}/results.jsonl
    num_generations: 4
    learning_rate: 1.0e-5
    max_steps: 8
  evaluate:  # scores with the reward that GRPO trained on; give it another reward to see what else changed
    policies:
      sft: ${sft}/final
      dpo: ${dpo}/final
      grpo: ${grpo}/final
    dataset_name: ${held_out}/results.jsonl
    reference_columns: []
