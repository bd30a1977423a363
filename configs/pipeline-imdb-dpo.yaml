# Positive film reviews by DPO on two CPU cores, and an evaluation by a classifier that training never sees.
# `train` and `dev` are files of pairs: a positive review as `chosen`, and its negative rewrite as `rejected`.
# docs/performance.md has the results.
vars:
  train: null
  dev: null

defaults:
  seed: 0
  dtype: float32

stages:
  dev_openings:
    command: prepare
    dataset_name: ${dev}
    function: rloom.pipeline.makers:openings
    kwargs: {columns: [chosen, rejected], words: 4, distinct: true}
  dpo:
    model_name_or_path: distilbert/distilgpt2
    dataset_name: ${train}
    max_length: 40
    learning_rate: 3.0e-5
    max_steps: 50
  evaluate:
    policies:
      start: distilbert/distilgpt2
      dpo: ${dpo}/final
    dataset_name: ${dev_openings}/results.jsonl
    reference_columns: []
    max_completion_length: 24
    reward_model_name_or_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    reward_label: POSITIVE
