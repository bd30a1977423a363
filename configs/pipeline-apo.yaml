# Two rounds of Adversarial Preference Optimization. In each, the reward model learns to put gold answers above the
# policy's samples, and the policy then learns the samples that this model likes best.
# For a node with several GPUs. This recipe has not been run at this size.
vars:
  model: Qwen/Qwen2.5-1.5B-Instruct
  preferences: Anthropic/hh-rlhf
  gold: null  # rows of `prompt` and its gold `answer`
  prompts: null  # other prompts, to improve the policy on
  test: null

defaults:
  max_length: 1024
  max_completion_length: 256
  reward_input: chat
  learning_rate: 5.0e-6
  apo_sample_num: 4  # the `num_generations` of the stages that write APO rows
  apo_loss_coeff: 1.0

stages:
  reward_0: {command: reward, model_name_or_path: "${model}", dataset_name: "${preferences}", batch_size: 64}

  contrast_1: &contrast
    command: sample
    model_name_or_path: ${model}
    reward_model_name_or_path: ${reward_0}/final
    dataset_name: ${gold}
    num_generations: 4
    write_apo: true
  reward_1: &reward
    command: reward
    model_name_or_path: ${reward_0}/final
    dataset_name: ["${preferences}", "${contrast_1}/apo.jsonl"]
    batch_size: 64
  best_1: &best
    command: sample
    model_name_or_path: ${model}
    reward_model_name_or_path: ${reward_1}/final
    dataset_name: ${prompts}
    num_generations: 8
    missing_eos_penalty: 1.0
  sft_1: &sft
    command: sft
    model_name_or_path: ${model}
    dataset_name: ${best_1}/results.jsonl
    batch_size: 64

  contrast_2: {<<: *contrast, model_name_or_path: "${sft_1}/final", reward_model_name_or_path: "${reward_1}/final"}
  reward_2: {<<: *reward, dataset_name: ["${preferences}", "${contrast_2}/apo.jsonl"]}
  best_2: {<<: *best, model_name_or_path: "${sft_1}/final", reward_model_name_or_path: "${reward_2}/final", seed: 2}
  sft_2: {<<: *sft, model_name_or_path: "${sft_1}/final", dataset_name: "${best_2}/results.jsonl"}

  evaluate:
    policies:
      start: ${model}
      round_1: ${sft_1}/final
      round_2: ${sft_2}/final
    dataset_name: ${test}
    reward_model_name_or_path: ${reward_0}/final
