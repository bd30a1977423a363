# GRPO in a game of three turns, for a laptop: rloom pipeline --config pipeline-treasure-hunt
vars:
  seed: 0

stages:
  games: {command: prepare, function: "rloom.pipeline.makers:treasure_hunts"}
  held_out: {command: prepare, function: "rloom.pipeline.makers:treasure_hunts", kwargs: {count: 100, held_out: true}}
  grpo:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset_name: ${games}/results.jsonl
    eval_dataset_name: ${held_out}/results.jsonl
    environment_factory: rloom.episodes.examples:TreasureHunt
    reward_funcs: [rloom.episodes.examples:progress]
    pass_threshold: 2  # both rewards are 1 only for a game that is won
    seed: ${seed}
    max_prompt_length: 160
    max_completion_length: 112
    prompts_per_step: 4
    num_generations_eval: 1
    learning_rate: 3.0e-5
    max_steps: 20
    eval_steps: 10
