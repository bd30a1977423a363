# GRPO with an answer checker, on made-up questions, for a laptop: rloom pipeline --config pipeline-grpo-small
vars:
  seed: 0

stages:
  questions: {command: prepare, function: "rloom.pipeline.makers:toy_lookups"}
  held_out: {command: prepare, function: "rloom.pipeline.makers:toy_lookups", kwargs: {count: 100, held_out: true}}
  grpo:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset_name: ${questions}/results.jsonl
    eval_dataset_name: ${held_out}/results.jsonl
    reward_funcs: [rloom.rewards.gsm8k:gsm8k_reward]
    seed: ${seed}
    max_completion_length: 32
    num_generations_eval: 2
    learning_rate: 2.0e-5
    max_steps: 45
    eval_steps: 15
