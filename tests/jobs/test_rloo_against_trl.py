"""TRL's RLOOTrainer is the oracle: it is given rloom's completions, and must arrive at rloom's numbers."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import RLOOConfig, RLOOTrainer

from tests import oracles, tiny

pytestmark = pytest.mark.ray


def rewards():
    """Local functions, which travel to the actors by value."""

    def large_ids(completion_ids, **_):
        return [None if ids[0] % 4 == 0 else sum(ids) / 30 for ids in completion_ids]

    def brevity(completion_ids, **_):
        return [None if ids[0] % 2 == 0 else -len(ids) / 4 for ids in completion_ids]

    return [large_ids, brevity]


def replay_in_trl(run, base, changes, folder):
    settings = {k: base[k] for k in ("num_generations", "max_completion_length", "beta", "optim", "learning_rate")}
    settings |= {"lr_scheduler_type": "constant", "max_grad_norm": 0} | changes
    mini_batches, completions = settings.pop("num_mini_batches", 1), base["prompts_per_step"] * base["num_generations"]
    arguments = RLOOConfig(
        **settings,
        output_dir=folder,
        per_device_train_batch_size=completions // mini_batches,
        steps_per_generation=mini_batches,
        max_steps=len(run.steps) * settings.get("num_iterations", 1) * mini_batches,
        shuffle_dataset=False,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    tokenizer = AutoTokenizer.from_pretrained(base["model_name_or_path"], pad_token="</s>")
    prompts = Dataset.from_list([{"prompt": group.prompt.content} for step in run.steps for group in step.groups])
    trainer = RLOOTrainer(base["model_name_or_path"], rewards(), arguments, prompts, processing_class=tokenizer)

    rollouts, advantages, score = iter(run.steps), [], trainer._generate_and_score_completions

    def replay(prompt_ids, *_):
        groups = next(rollouts).groups
        assert prompt_ids == [group.prompt.token_ids.tolist() for group in groups for _ in group.completions]
        return [completion.token_ids.tolist() for group in groups for completion in group.completions]

    def score_and_note(inputs):
        batch = score(inputs)
        advantages.append(batch["advantages"].numpy())
        return batch

    trainer._generate_single_turn, trainer._generate_and_score_completions = replay, score_and_note
    trainer.train()
    return trainer, advantages


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_iterations": 2, "learning_rate": 0.03, "epsilon_high": 0.3},
        {"num_iterations": 2, "num_mini_batches": 2, "lr_scheduler_type": "linear"},
        {"normalize_advantages": True, "max_grad_norm": 5.0, "temperature": 0.7},
        {"reward_weights": [2.0, 0.5], "reward_clip_range": (-0.5, 5.0), "mask_truncated_completions": True},
        {"beta": 0.0, "optim": "adamw_torch", "learning_rate": 1e-3, "weight_decay": 0.1, "adam_epsilon": 1e-4},
    ],
    ids=str,
)
def test_advantages_loss_and_gradients_equal_those_of_trl(train, base, tmp_path, monkeypatch, changes):
    # TRL draws its mini-batches at random; rloom takes them in order.
    monkeypatch.setattr("trl.trainer.rloo_trainer.shuffle_sequence_dict", lambda batch: batch)
    run = train(**changes, reward_model_name_or_path=None, reward_funcs=rewards(), max_steps=3)
    trainer, advantages = replay_in_trl(run, base, changes, tmp_path)

    def trl_metric(name):
        logged = [entry[name] for entry in trainer.state.log_history if name in entry]
        return np.reshape(logged, (len(run.steps), -1)).mean(axis=1)

    np.testing.assert_allclose([step.advantages.flatten() for step in run.steps], advantages, atol=2e-5)
    for name in (
        "loss",
        "clip_ratio/region_mean",
        "completions/mean_length",
        *(["kl"] if "beta" not in changes else []),
    ):
        np.testing.assert_allclose(run.metric(name), trl_metric(name), atol=1e-5, err_msg=name)
    np.testing.assert_allclose(run.metric("grad_norm"), trl_metric("grad_norm"), rtol=1e-4)
    start = oracles.weights(tiny.causal(tie_word_embeddings=True))
    ours = oracles.weights(AutoModelForCausalLM.from_pretrained(run.folder / "final", dtype=torch.float32))
    assert oracles.relative_error(ours - start, oracles.weights(trainer.model) - start) < 1e-4

    assert sum(run.metric("completions/unscored")) > 0
    if "num_iterations" in changes:
        assert max(run.metric("clip_ratio/region_mean")) > 0
    else:
        np.testing.assert_allclose(run.metric("entropy"), trl_metric("entropy"), atol=1e-5)
