"""TRL's GRPOTrainer is the oracle: it is given rloom's completions, and must arrive at rloom's numbers."""

from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from rloom.config.grpo import GrpoConfig
from tests import oracles, tiny
from tests.jobs.test_rloo_against_trl import rewards

pytestmark = pytest.mark.ray

SEVERAL = {"num_iterations": 2, "num_mini_batches": 2, "learning_rate": 0.2}
STALE = {"rollout.workers": 1, "max_staleness": 1, "learning_rate": 0.2}


class ReplayingTrainer(GRPOTrainer):
    """It takes the completions of an rloom run, and their sampler's log-probs as if they were vLLM's."""

    def replay(self, run, is_stale):
        self._rollouts, self._is_stale, self.advantages = iter(run.steps), is_stale, []
        self.train()

    def _generate_single_turn(self, prompt_ids, *_):
        groups = next(self._rollouts).groups
        assert prompt_ids == [group.prompt.token_ids.tolist() for group in groups for _ in group.completions]
        self._completions = [completion for group in groups for completion in group.completions]
        return [completion.token_ids.tolist() for completion in self._completions], None, None

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        self.advantages.append(batch["advantages"].numpy())
        if self._is_stale:
            logprobs = [torch.tensor(completion.sampler_logprobs) for completion in self._completions]
            batch["sampling_per_token_logps"] = torch.nn.utils.rnn.pad_sequence(logprobs, batch_first=True)
        return batch

    def _compute_loss(self, model, inputs):
        # rloom divides by this update's tokens, where TRL takes the mean over the rollout's updates.
        if self.args.gradient_accumulation_steps == 1:
            inputs = inputs | {"num_items_in_batch": inputs["completion_mask"].sum() * self.args.steps_per_generation}
        self.use_vllm = self._is_stale
        loss = super()._compute_loss(model, inputs)
        self.use_vllm = False
        return loss


def replay_in_trl(run, base, changes, folder, one_by_one=False):
    settings = {k: base[k] for k in ("num_generations", "max_completion_length", "optim", "learning_rate")}
    settings |= {"lr_scheduler_type": "constant", "max_grad_norm": 0} | changes
    is_stale, _ = (settings.pop(key, None) for key in ("max_staleness", "rollout.workers"))
    mini_batches, completions = settings.pop("num_mini_batches", 1), base["prompts_per_step"] * base["num_generations"]
    arguments = GRPOConfig(
        **settings,
        output_dir=folder,
        per_device_train_batch_size=1 if one_by_one else completions // mini_batches,
        gradient_accumulation_steps=completions if one_by_one else 1,
        steps_per_generation=completions if one_by_one else mini_batches,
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
    trainer = ReplayingTrainer(base["model_name_or_path"], rewards(), arguments, prompts, processing_class=tokenizer)
    trainer.replay(run, bool(is_stale))
    return trainer


def limits(low, high):
    return {"vllm_importance_sampling_clip_min": low, "vllm_importance_sampling_clip_max": high}


@pytest.mark.parametrize(
    "changes",
    [
        *({"loss_type": loss} for loss in ("dapo", "grpo", "dr_grpo", "cispo", "sapo")),
        {"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": True} | SEVERAL,
        {"loss_type": "grpo", "beta": 0.3, "delta": 1.25} | SEVERAL,
        {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.3, "use_bias_correction_kl": False} | SEVERAL,
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.02} | SEVERAL,
        {"loss_type": "cispo", "epsilon_high": 1.1, "scale_rewards": "batch"} | SEVERAL,
        {"loss_type": "sapo", "sapo_temperature_neg": 2.0, "entropy_coef": 0.1} | SEVERAL,
        {"scale_rewards": "batch", "max_grad_norm": 0.5, "temperature": 0.7},
        {"scale_rewards": "batch", "beta": 0.3, "learning_rate": 0.2},
        {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [2.0, 0.5]},
        {"entropy_coef": 0.2, "temperature": 0.7},
        {"entropy_coef": 0.2, "loss_type": "dr_grpo", "mask_truncated_completions": True},
        *({"vllm_importance_sampling_mode": f"token_{m}"} | limits(0.9, 1.1) | STALE for m in ("truncate", "mask")),
        *({"vllm_importance_sampling_mode": f"sequence_{m}"} | limits(0.7, 1.3) | STALE for m in ("truncate", "mask")),
    ],
    ids=str,
)
def test_advantages_loss_and_gradients_equal_those_of_trl(train, base, tmp_path, monkeypatch, changes):
    # TRL draws its mini-batches at random; rloom takes them in order.
    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch)
    settings = {"beta": 0, "reward_model_name_or_path": None, "reward_funcs": rewards(), "max_steps": 3} | changes
    run = train(schema=GrpoConfig, **settings)
    trainer = replay_in_trl(run, base, changes, tmp_path)

    def trl_metric(name):
        logged = [entry[name] for entry in trainer.state.log_history if name in entry]
        return np.reshape(logged, (len(run.steps), -1)).mean(axis=1)

    np.testing.assert_allclose([step.advantages.flatten() for step in run.steps], trainer.advantages, atol=2e-5)
    names = [name for name in trainer.state.log_history[0] if "clip_ratio" in name or name in ("loss", "kl")]
    for name in (name for name in names if not name.endswith(("_min", "_max"))):
        np.testing.assert_allclose(run.metric(name), trl_metric(name), atol=1e-5, err_msg=name)
    np.testing.assert_allclose(run.metric("grad_norm"), trl_metric("grad_norm"), rtol=1e-4)
    start = oracles.saved(Path(base["model_name_or_path"]))
    trainer.model.save_pretrained(tmp_path / "trl")
    assert (
        oracles.relative_error(oracles.saved(run.folder / "final") - start, oracles.saved(tmp_path / "trl") - start)
        < 1e-4
    )

    assert sum(run.metric("completions/unscored")) > 0
    if "num_iterations" in changes and changes["loss_type"] != "sapo":
        bounds = (
            ["cispo_clip_ratio"] if "cispo_clip_ratio" in names else ["clip_ratio/low_mean", "clip_ratio/high_mean"]
        )
        assert all(max(run.metric(name)) > 0 for name in bounds)
    if "max_staleness" in changes:
        assert 0 < max(trl_metric("sampling/frac_modified_importance_sampling_ratio")) < 1


@pytest.mark.parametrize(
    "changes", [{}, {"loss_type": "dr_grpo", "router_aux_loss_coef": 0.2}], ids=["the model's own", "streamed"]
)
def test_the_load_balancing_loss_is_that_of_trl_with_one_sequence_in_a_pass(train, base, tmp_path, changes):
    experts = tiny.causal("mixtral", router_aux_loss_coef=0.5)
    model = {"model_name_or_path": tiny.save(tmp_path / "experts", experts, tiny.word_tokenizer())}
    settings = {"beta": 0, "reward_model_name_or_path": None, "reward_funcs": rewards()} | model | changes
    run = train(schema=GrpoConfig, **settings)
    trainer = replay_in_trl(run, base | model, changes, tmp_path, one_by_one=True)
    for name in ("aux_loss", "loss", "grad_norm"):
        logged = [entry[name] for entry in trainer.state.log_history if name in entry]
        np.testing.assert_allclose(run.metric(name), logged, rtol=1e-4, err_msg=name)
    start = oracles.saved(tmp_path / "experts")
    trainer.model.save_pretrained(tmp_path / "trl")
    moved, expected = (oracles.saved(folder) - start for folder in (run.folder / "final", tmp_path / "trl"))
    assert oracles.relative_error(moved, expected) < 1e-4
