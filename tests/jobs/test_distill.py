"""`rloom distill`: TRL's DistillationTrainer and plain torch are the oracles of its two forms."""

from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DistillationConfig, DistillationTrainer

from rloom.config.distill import DistillConfig
from tests import agents, oracles, tiny
from tests.agents import TOOLS, call
from tests.jobs.interruptions import ADAM, After, assert_unharmed, column, signal_worker

pytestmark = pytest.mark.ray

SHARDED = {"policy.zero_stage": 3, "reference.zero_stage": 3, "max_tokens_per_microbatch": 12}
load = AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another architecture and size than the student."""
    return tiny.save(
        tmp_path_factory.mktemp("teacher"), tiny.causal("gemma2", 5, hidden_size=48), tiny.word_tokenizer()
    )


@pytest.fixture(scope="module")
def run(train, base, teacher):
    own = {
        key: value for key, value in base.items() if key not in ("beta", "reward_model_name_or_path", "num_generations")
    }
    own |= {"teacher_model_name_or_path": teacher, "prompts_per_step": 5}
    return lambda workers=1, **changes: train(workers, own, schema=DistillConfig, **changes)


def distributions(model, prompt, completion, temperature=1.0):
    """The log-probs of all tokens, at each token that the student sampled."""
    ids = torch.tensor([[*prompt.token_ids.tolist(), *completion.token_ids.tolist()]])
    logprobs = (model(input_ids=ids).logits[0, len(prompt.token_ids) - 1 : -1] / temperature).log_softmax(-1)
    return logprobs[completion.sampled(np.arange(len(logprobs)))]


def assert_takes_the_step(ours, student, teacher, token_losses):
    """`token_losses` maps both distributions, the sampled tokens and the rewards' advantage to each token's loss."""
    [step], losses = ours.steps, []
    for group, advantages in zip(step.groups, step.advantages, strict=True):
        for completion, advantage in zip(group.completions, advantages, strict=True):
            own, theirs = (distributions(model, group.prompt, completion) for model in (student, teacher))
            tokens = torch.tensor(completion.sampled(completion.token_ids)).long()
            losses.append(token_losses(own, theirs.detach(), tokens[:, None], advantage))
    torch.cat(losses).mean().backward()
    moved = oracles.weights(student) - oracles.weights(load(ours.folder / "final"))
    assert oracles.relative_error(moved, oracles.gradient(student)) < 1e-4


def sampled_token_loss(weight):
    def losses(student, teacher, tokens, advantage):
        own, theirs = student.gather(1, tokens), teacher.gather(1, tokens)
        return -(advantage + weight * (theirs - own.detach())) * own

    return losses


def lumped_loss(k, weight=1.0):
    def losses(student, teacher, tokens, advantage):
        ids = teacher[:, : student.shape[1]].topk(k).indices
        p, q = (logprobs.double().exp().gather(1, ids) for logprobs in (student, teacher))
        p, q = (torch.column_stack([top, 1 - top.sum(dim=1)]) for top in (p, q))
        return weight * (p * (p / q).log()).sum(dim=1) - advantage * student.gather(1, tokens)[:, 0]

    return losses


class ReplayingTrainer(DistillationTrainer):
    def _generate_single_turn(self, prompt_ids, *_, **__):
        groups = next(self.steps).groups
        assert prompt_ids == [group.prompt.token_ids.tolist() for group in groups]
        return [group.completions[0].token_ids.tolist() for group in groups]


@pytest.mark.parametrize("changes", [{}, {"beta": 0.0}, {"beta": 0.3, "temperature": 0.7}], ids=str)
def test_over_the_whole_vocabulary_loss_and_gradient_equal_those_of_trl(run, base, teacher, tmp_path, changes):
    ours = run(distill_top_k=10**6, learning_rate=0.1, **changes)
    settings = {key: base[key] for key in ("max_completion_length", "optim", "lr_scheduler_type", "max_grad_norm")}
    settings |= {"max_steps": 2, "per_device_train_batch_size": 5, "learning_rate": 0.1, "shuffle_dataset": False}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "logging_steps": 1}
    trainer = ReplayingTrainer(
        base["model_name_or_path"],
        load(teacher, attn_implementation="eager"),
        DistillationConfig(str(tmp_path), save_strategy="no", report_to="none", **settings, **changes),
        Dataset.from_list([{"prompt": group.prompt.content} for step in ours.steps for group in step.groups]),
        processing_class=AutoTokenizer.from_pretrained(base["model_name_or_path"], pad_token="</s>"),
    )
    trainer.steps = iter(ours.steps)
    trainer.train()
    for name in ("loss", "grad_norm", "entropy"):
        logged = [entry[name] for entry in trainer.state.log_history if name in entry]
        np.testing.assert_allclose(ours.metric(name), logged, rtol=1e-4, err_msg=name)
    trainer.model.save_pretrained(tmp_path / "trl")
    start = oracles.saved(Path(base["model_name_or_path"]))
    moved, expected = (oracles.saved(folder) - start for folder in (ours.folder / "final", tmp_path / "trl"))
    assert oracles.relative_error(moved, expected) < 1e-4


@pytest.mark.parametrize("rewarded", [False, True], ids=["alone", "with rewards"])
@pytest.mark.parametrize("k", [None, 4])
def test_each_form_takes_the_step_of_plain_torch(run, base, teacher, k, rewarded):
    rewards = {"reward_model_name_or_path": base["reward_model_name_or_path"]} if rewarded else {}
    ours = run(max_steps=1, learning_rate=1.0, distill_top_k=k, distill_weight=0.5, **rewards)
    student, plain = load(base["model_name_or_path"]), load(teacher, attn_implementation="eager")
    [step] = ours.steps
    assert (step.advantages.shape[1], step.advantages.any(), "reward" in step.metrics) == (
        1 + 7 * rewarded,
        *[rewarded] * 2,
    )
    own, theirs = (oracles.sequence_logprobs(model, step.groups).sum().item() for model in (student, plain))
    assert step.metrics["kl"] == pytest.approx((own - theirs) / step.metrics["completions/tokens"], rel=1e-4)
    assert_takes_the_step(ours, student, plain, lumped_loss(k, 0.5) if k else sampled_token_loss(0.5))


@pytest.mark.parametrize("k", [None, 3])
def test_with_tools_only_the_students_own_tokens_are_distilled(run, tmp_path, k):
    calls = [call("add", a=1, b=2)]
    student, teacher = (agents.save_policy(tmp_path / str(width), calls, width) for width in (32, 16))
    settings = {"model_name_or_path": student, "teacher_model_name_or_path": teacher, "tools": [f"{TOOLS}:add"]}
    settings |= {"dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", agents.rows(3)), "prompts_per_step": 3}
    ours = run(**settings, max_steps=1, learning_rate=1.0, max_completion_length=200, distill_top_k=k)
    assert ours.metric("tools/call_frequency")[0] > 0
    assert_takes_the_step(ours, load(student), load(teacher), lumped_loss(k) if k else sampled_token_loss(1.0))


def test_padded_embedding_rows_are_no_difference(run, base, tmp_path):
    padded = tiny.save(tmp_path / "padded", tiny.causal(seed=2, vocab_size=tiny.VOCABULARY + 6), tiny.word_tokenizer())
    ours = run(teacher_model_name_or_path=padded, max_steps=1, learning_rate=1.0, distill_top_k=5)
    assert_takes_the_step(ours, load(base["model_name_or_path"]), load(padded), lumped_loss(5))

    # A student learns not to draw the rows that its teacher lacks.
    for k in (None, 10**6):
        settings = {"optim": "adamw_torch_fused", "learning_rate": 0.02, "max_steps": 6, "distill_top_k": k}
        ours = run(model_name_or_path=padded, num_generations=4, **settings)
        first, last = (
            np.concatenate([ids for group in step for ids in group]) >= tiny.VOCABULARY
            for step in ours.completions[::5]
        )
        assert last.mean() < first.mean() / 2


@pytest.mark.parametrize("k", [None, 4])
def test_two_sharded_ranks_and_a_killed_teacher_and_student_change_nothing(run, base, tmp_path, k):
    # With three prompts, one rank has passes with nothing to do.
    settings = ADAM | {"max_steps": 4, "prompts_per_step": 3, "distill_top_k": k, "num_iterations": 2 if k else 1}
    kills = {1: lambda: signal_worker(tmp_path, "reference"), 3: lambda: signal_worker(tmp_path, "policy", 1)}
    run(2, **settings, **SHARDED, save_steps=2, output_dir=tmp_path, callbacks=[After(kills if k else {})])
    assert not k or column(tmp_path, "role", "recoveries.jsonl") == ["reference", "policy"]
    assert_unharmed(tmp_path, run(**settings).folder, oracles.saved(Path(base["model_name_or_path"])))


def test_a_lora_student_nears_a_quantised_teacher_and_reports_the_held_out_kl(run, teacher, tmp_path):
    settings = {
        "use_peft": True,
        "lora_target_modules": "all-linear",
        "optim": "adamw_torch_fused",
        "learning_rate": 0.01,
    }
    settings |= {
        "dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.prompt_rows(220)),
        "eval_dataset_size": 20,
        "num_generations_eval": 16,  # the KL is estimated from the sampled tokens
    }
    ours = run(**settings, max_steps=25, prompts_per_step=16, distill_top_k=8, **{"reference.load_in_4bit": True})
    assert ours.summary["best_eval_kl"] == ours.summary["eval_kl"] < ours.summary["initial_eval_kl"] / 2
    unquantised = run(**settings, max_steps=1)
    assert 0 < abs(unquantised.summary["initial_eval_kl"] / ours.summary["initial_eval_kl"] - 1) < 0.2
    page, card = ((ours.folder / name).read_text(encoding="utf-8") for name in ("report.html", "final/README.md"))
    assert "Is it nearing the teacher?" in page and "gaming" not in page
    assert "rloom distill" in card and "eval_kl" in card and teacher not in card
