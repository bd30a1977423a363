# RLOO towards positive text, and then its distillation into the model that it started from, for a laptop:
# rloom pipeline --config pipeline-distill-small
vars:
  model: distilbert/distilgpt2
  reward_model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE

defaults:
  seed: 0
  max_completion_length: 12
  learning_rate: 5.0e-5
  lr_scheduler_type: constant

stages:
  prompts: {command: prepare, function: "rloom.pipeline.makers:toy_reviews"}
  held_out: {command: prepare, function: "rloom.pipeline.makers:toy_reviews", kwargs: {held_out: true}}
  rloo:
    model_name_or_path: ${model}
    dataset_name: ${prompts}/results.jsonl
    reward_model_name_or_path: ${reward_model}
    reward_label: ${label}
    num_generations: 4
    beta: 0.02
    max_steps: 20
  distill:  # it sees no reward
    model_name_or_path: ${model}
    teacher_model_name_or_path: ${rloo}/final
    dataset_name: ${prompts}/results.jsonl
    eval_dataset_name: ${held_out}/results.jsonl
    num_generations: 4
    max_steps: 10
  evaluate:
    policies:
      start: ${model}
      teacher: ${rloo}/final
      student: ${distill}/final
    dataset_name: ${held_out}/results.jsonl
    reference_columns: []
    num_generations: 4
    reward_model_name_or_path: ${reward_model}
    reward_label: ${label}
