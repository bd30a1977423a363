# Arithmetic word problems with the built-in checker as the only reward: SFT on the worked solutions, RLOO, and the
# share of correct answers on the test set. For one GPU or more. This recipe has not been run at this size.
vars:
  model: Qwen/Qwen2.5-1.5B
  problems: openai/gsm8k  # question, answer; with the splits train and test

defaults:
  dataset_name: ${problems}
  dataset_config: main
  columns: {prompt: question}
  prompt_template: "Question: {}\nWork it out, and end with '#### ' and the number.\nAnswer:\n"
  reward_funcs: [rloom.rewards.gsm8k:gsm8k_reward]
  max_completion_length: 384
  use_peft: true
  lora_target_modules: all-linear

stages:
  sft:
    model_name_or_path: ${model}
    batch_size: 32
    learning_rate: 1.0e-4
  rloo:
    model_name_or_path: ${sft}/final
    prompts_per_step: 32
    num_generations: 8
    beta: 0.01
    learning_rate: 1.0e-5
  evaluate:
    policies:
      base: ${model}
      sft: ${sft}/final
      rloo: ${rloo}/final
    reference_columns: []
    temperature: 0
