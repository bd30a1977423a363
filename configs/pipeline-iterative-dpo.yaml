# Two rounds of sampling pairs and DPO on them, for a laptop: rloom pipeline --config pipeline-iterative-dpo
# Each round's reference is the model that it starts from. For another round, copy `sample_2` and `dpo_2`.
vars:
  model: distilbert/distilgpt2
  reward_model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE

defaults:
  max_completion_length: 12
  reward_model_name_or_path: ${reward_model}
  reward_label: ${label}
  num_print_samples: 0
  write_pairs: true
  learning_rate: 2.0e-5

stages:
  prompts: {command: prepare, function: "rloom.pipeline.makers:toy_reviews"}
  held_out: {command: prepare, function: "rloom.pipeline.makers:toy_reviews", kwargs: {held_out: true}}
  sample_1: {command: sample, model_name_or_path: "${model}", dataset_name: "${prompts}/results.jsonl", num_generations: 4}
  dpo_1: {command: dpo, model_name_or_path: "${model}", dataset_name: "${sample_1}/pairs.jsonl"}
  sample_2:
    command: sample
    model_name_or_path: ${dpo_1}/final
    dataset_name: ${prompts}/results.jsonl
    num_generations: 4
    seed: 2
  dpo_2: {command: dpo, model_name_or_path: "${dpo_1}/final", dataset_name: "${sample_2}/pairs.jsonl"}
  evaluate:  # scores with the reward that chose the pairs; give it another reward to see what else changed
    policies:
      start: ${model}
      round_1: ${dpo_1}/final
      round_2: ${dpo_2}/final
    dataset_name: ${held_out}/results.jsonl
    reference_columns: []
