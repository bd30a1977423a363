# The whole loop on made-up reviews, for a laptop: rloom pipeline --config pipeline-small
vars:
  model: distilbert/distilgpt2
  judge: distilbert/distilbert-base-uncased-finetuned-sst-2-english

defaults:
  seed: 0
  max_completion_length: 8

stages:
  reviews: {command: prepare, function: "rloom.pipeline.makers:toy_reviews", kwargs: {both_sides: true}}
  pairs: {command: prepare, function: "rloom.pipeline.makers:toy_reviews"}
  held_out: {command: prepare, function: "rloom.pipeline.makers:toy_reviews", kwargs: {held_out: true}}
  sft:
    model_name_or_path: ${model}
    dataset_name: ${reviews}/results.jsonl
    batch_size: 16
    learning_rate: 1.0e-4
  reward:
    model_name_or_path: ${sft}/final
    dataset_name: ${pairs}/results.jsonl
    eval_dataset_name: ${held_out}/results.jsonl
    num_print_samples: 0
  rloo:
    model_name_or_path: ${sft}/final
    reward_model_name_or_path: ${reward}/final
    reward_standardize: true
    dataset_name: ${pairs}/results.jsonl
    num_generations: 4
    learning_rate: 2.0e-5
    max_steps: 12
  evaluate:
    policies:
      sft: ${sft}/final
      rloo: ${rloo}/final
    dataset_name: ${held_out}/results.jsonl
    reference_columns: []
    reward_model_name_or_path: ${judge}
    reward_label: POSITIVE
