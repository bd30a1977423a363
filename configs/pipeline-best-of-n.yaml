# Two rounds of rejection sampling: draw 16 answers, keep the best, fine-tune on it. For another round, copy the last
# two stages. For one GPU or more. This recipe has not been run at this size.
vars:
  model: Qwen/Qwen2.5-1.5B-Instruct
  prompts: trl-lib/ultrafeedback-prompt  # with the splits train and test
  reward_model: OpenAssistant/reward-model-deberta-v3-large-v2

defaults:
  reward_model_name_or_path: ${reward_model}
  num_generations: 16
  max_prompt_length: 256
  max_completion_length: 256
  missing_eos_penalty: 1.0
  learning_rate: 1.0e-5

stages:
  sample_1: {command: sample, model_name_or_path: "${model}", dataset_name: "${prompts}", max_rows: 5000}
  sft_1: {command: sft, model_name_or_path: "${model}", dataset_name: "${sample_1}/results.jsonl", batch_size: 64}
  sample_2: {command: sample, model_name_or_path: "${sft_1}/final", dataset_name: "${prompts}", max_rows: 5000, seed: 2}
  sft_2: {command: sft, model_name_or_path: "${sft_1}/final", dataset_name: "${sample_2}/results.jsonl", batch_size: 64}
  evaluate:  # scores with the reward that selected the samples; give it another reward to see what else changed
    policies:
      start: ${model}
      round_1: ${sft_1}/final
      round_2: ${sft_2}/final
    dataset_name: ${prompts}
    max_rows: 1000
