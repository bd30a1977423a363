"""Made-up folders of runs, written as the jobs write them."""

import json

import numpy as np

from rloom.evaluation.comparison import Answer, Systems
from rloom.evaluation.statistics import summarise
from rloom.runs.folder import RunFolder


def write(path, config, summary=None, **logs):
    path.mkdir(parents=True, exist_ok=True)
    folder = RunFolder(path)
    folder.write_config(json.dumps(config))
    for name, rows in logs.items():
        folder.append(f"{name}.jsonl", rows)
    if summary:
        folder.write_json("summary.json", summary)
    return path


def rloo(path, rewards=None, judged=None, word="soup", config=None, finished=True, **logs):
    """`judged` are a judge's means at evenly spaced evaluations, from step 0. `word` is in every text and name."""
    rewards = np.linspace(0, 1, 20) if rewards is None else rewards
    evaluated = dict(zip(np.linspace(0, len(rewards), len(judged)).astype(int), judged, strict=True)) if judged else {}

    def evaluation(step):
        judge = {f"eval_judges/{word}/mean": evaluated[step], f"eval_judges/{word}/std": 0.1}
        return {"eval_reward": rewards[max(step - 1, 0)]} | judge

    def answer(step, row, sample=0):
        texts = {"prompt": f"The {word} of day {row}", "completion": f" {word} {step}.{sample}"}
        return {"step": step, "row": row, "reward": rewards[max(step - 1, 0)] + sample, "ended": True} | texts

    metrics = [
        {"step": step, "step_time": 2.0, "time/sample": 1.0, "time/train": 0.5, f"idle/{word}": 0.25, "reward": reward}
        | {"kl_per_sequence": step / 10, "entropy": 3 - step / 1e4, "completions/mean_length": 9 + step % 2}
        | {f"rewards/{word}/mean": reward, "rewards/other/mean": 0.0, f"own/{word}": step}
        | (evaluation(step) if step in evaluated else {})
        for step, reward in enumerate(rewards, 1)
    ]
    completions = [
        answer(step, step, sample) | {"advantage": 2.0 * sample - 1, "rewards": {word: 0.0, "other": 1.0}}
        for step in range(1, len(rewards) + 1)
        for sample in range(2)
    ]
    held_out = [answer(step, row) | {"judges": {word: evaluated[step]}} for step in evaluated for row in range(10)]
    initial = {f"initial_{name}": value for name, value in evaluation(0).items()} if judged else {}
    settings = {"prompts_per_step": 1, "num_generations": 2, "max_steps": len(rewards)} | (config or {})
    logs = {"metrics": metrics, "completions": completions, "eval_completions": held_out} | logs
    return write(path, settings, ({"steps": len(rewards)} | initial) if finished else None, **logs)


def reward(path, word="soup"):
    """Of four held-out pairs, the last two are wrong: by 1 and by 3."""
    figures = {"accuracy": 0.5, "accuracy_low": 0.15, "accuracy_high": 0.85, "pairs": 4, "longer_wins_accuracy": 0.0}
    metrics = [{"step": 1, "accuracy": 0.4, "loss": 0.7} | {f"eval_{name}": value for name, value in figures.items()}]
    lines = [
        {"step": 1, "origin": f"{word}, line {at}", "labels": [0, 1], "scores": [0.0, gap], "lengths": [9, at]}
        | ({"prompt": word, "responses": [f"bad {word}", f"good {word}"]} if gap < 0 else {})
        for at, gap in enumerate([2.0, 2.0, -1.0, -3.0])
    ]
    return write(path, {"center_rewards_coefficient": None}, {"steps": 1}, metrics=metrics, eval_scores=lines)


def evaluation(path, names=("base", "good", "best")):
    """Each system beats those before it on 18 of 20 prompts."""
    rows = [
        {
            name: [Answer(f"{name} {'x' * at}", score=rank * (1.5 if at > 1 else -1.5))]
            for rank, name in enumerate(names)
        }
        for at in range(20)
    ]
    results = [
        {"prompt": f"Question {at}", "row": at}
        | {f"{name}_output": answer.text for name, [answer] in row.items()}
        | {f"{name}_score": answer.score for name, [answer] in row.items()}
        for at, row in enumerate(rows)
    ]
    return write(path, {"policies": list(names)}, summarise(Systems(names, []), rows, None, True), results=results)
