# Positive film reviews on two CPU cores: SFT, a reward model, RLOO, and an evaluation by a held-out reward.
# `train` and `dev` are files of pairs: a positive review as `chosen`, and its negative rewrite as `rejected`.
# docs/performance.md has the results.
vars:
  train: null
  dev: null

defaults:
  seed: 0
  dtype: float32
  max_completion_length: 24

stages:
  reviews:  # of both sentiments, each cut into its first words and the rest
    command: prepare
    dataset_name: ${train}
    function: rloom.pipeline.makers:openings
    kwargs: {columns: [chosen, rejected], words: 4}
  dev_openings:
    command: prepare
    dataset_name: ${dev}
    function: rloom.pipeline.makers:openings
    kwargs: {columns: [chosen, rejected], words: 4, distinct: true}
  sft:
    model_name_or_path: distilbert/distilgpt2
    dataset_name: ${reviews}/results.jsonl
    max_length: 32
    batch_size: 32
    learning_rate: 1.0e-4
    eval_dataset_name: ${dev_openings}/results.jsonl
  reward:
    model_name_or_path: EleutherAI/pythia-14m
    dataset_name: ${train}
    eval_dataset_name: ${dev}
    max_length: 1024
    learning_rate: 3.0e-4
    num_print_samples: 0
  rloo:
    model_name_or_path: ${sft}/final
    dataset_name: ${reviews}/results.jsonl
    reward_model_name_or_path: ${reward}/final
    reward_standardize: true
    num_generations: 4
    beta: 0.03
    learning_rate: 3.0e-5
    max_steps: 50
  evaluate:
    policies:
      sft: ${sft}/final
      rloo: ${rloo}/final
    dataset_name: ${dev_openings}/results.jsonl
    reference_columns: []
    reward_model_name_or_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    reward_label: POSITIVE
