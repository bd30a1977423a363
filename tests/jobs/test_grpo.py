"""`rloom grpo`: neither the layout nor a kill changes its result, whichever groups it draws, drops or skips."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from rloom.config.grpo import GrpoConfig
from rloom.config.rloo import RlooConfig
from rloom.errors import RunError, Stopped
from rloom.models.logprobs import LogprobRunner
from tests import oracles, tiny
from tests.jobs.interruptions import ADAM, After, assert_unharmed, column, signal_worker, stop_after
from tests.oracles import saved

pytestmark = pytest.mark.ray

STREAMED = {"policy.zero_stage": 3, "reference.zero_stage": 3, "rollout.workers": 2, "max_tokens_per_microbatch": 24}
DYNAMIC = {"dynamic_sampling": True, "max_sampling_rounds": 3}
OWN_FUNCTIONS = """
import numpy as np

def above_the_median(rewards, lengths):
    return (rewards > np.nanmedian(rewards)) / lengths

def reinforce(inputs):
    return -inputs.advantages * inputs.logprobs - 0.1 * inputs.entropy
"""


@pytest.fixture(scope="module")
def grpo(train, tmp_path_factory):
    """Prompts that start with `the` or `a` have flat groups, and those with `a` are always solved."""

    def reward(prompts, completion_ids):
        flat = {"the": 0.1, "a": 1.0}
        return [flat.get(text.split()[0], sum(ids) % 5 / 4) for text, ids in zip(prompts, completion_ids, strict=True)]

    rows = [{"prompt": f"{first} {second}"} for first in ("the", "a", "we", "it") for second in tiny.WORDS.split()[2:7]]
    prompts = tiny.write_jsonl(tmp_path_factory.mktemp("grpo") / "prompts.jsonl", rows)
    base = {"schema": GrpoConfig, "dataset_name": prompts, "reward_model_name_or_path": None, "reward_funcs": [reward]}
    base |= {"beta": 0, "prompts_per_step": 5, "learning_rate": 0.1}
    return lambda workers=1, **changes: train(workers, **base | changes)


@pytest.fixture(scope="module")
def start(files):
    return saved(Path(files.policy))


def assert_agree(run, expected, start):
    assert run.completions == expected.completions
    for name in ("grad_norm", "loss"):
        np.testing.assert_allclose(run.metric(name), expected.metric(name), rtol=1e-4, atol=1e-6)
    assert oracles.relative_error(saved(run.folder / "final") - start, saved(expected.folder / "final") - start) < 1e-4


@pytest.mark.parametrize(
    "changes",
    [
        {"loss_type": "dapo", "scale_rewards": "batch", "mask_truncated_completions": True},
        {"loss_type": "grpo", "scale_rewards": "group", "beta": 0.2},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "entropy_coef": 0.1},
        {"multi_objective_aggregation": "normalize_then_sum", "entropy_coef": 0.1},
        {"loss_type": "cispo", "num_mini_batches": 3, "scale_rewards": "batch", "beta": 0.2} | DYNAMIC,
    ],
    ids=str,
)
def test_sharded_workers_that_stream_agree_with_one(grpo, start, changes):
    assert_agree(grpo(2, **changes, **STREAMED), grpo(**changes), start)


def test_sharded_workers_agree_with_one_on_the_load_balancing_loss(grpo, tmp_path):
    model = tiny.save(tmp_path / "experts", tiny.causal("mixtral"), tiny.word_tokenizer())
    changes = {"model_name_or_path": model, "router_aux_loss_coef": 0.5, "loss_type": "grpo"}
    sharded = grpo(2, **changes, **STREAMED, gradient_checkpointing=True)
    assert_agree(sharded, grpo(**changes, disabled_fast_paths=["packing"]), saved(Path(model)))
    assert min(sharded.metric("aux_loss")) >= 1


@pytest.mark.parametrize("schema", [GrpoConfig, RlooConfig])
def test_sharded_workers_that_sample_between_their_backward_passes_agree_with_one(grpo, start, schema):
    changes = DYNAMIC | {"schema": schema, "beta": 0.2}
    assert_agree(grpo(2, **changes, **{"policy.zero_stage": 3}), grpo(**changes), start)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
def test_flat_groups_take_no_pass_and_change_no_gradient(grpo, start, monkeypatch, loss_type):
    seen, forward = [], LogprobRunner.forward

    def counting(self, microbatch, *rest):
        seen.extend(part.prompt.tobytes() for part in microbatch)
        return forward(self, microbatch, *rest)

    monkeypatch.setattr(LogprobRunner, "forward", counting)
    run = grpo(loss_type=loss_type, prompts_per_step=10)
    prompts = {group.prompt.token_ids.tobytes(): group.prompt.content for step in run.steps for group in step.groups}
    assert {prompts[tokens].split()[0] for tokens in seen} == {"we", "it"}
    assert_agree(run, grpo(loss_type=loss_type, prompts_per_step=10, skip_flat_groups=False), start)
    assert {prompts[tokens].split()[0] for tokens in seen} == {"the", "a", "we", "it"}


@pytest.mark.parametrize("changes", [{}, DYNAMIC | {"beta": 0.1, "num_mini_batches": 2}], ids=str)
def test_a_step_of_only_flat_groups_has_no_gradient(grpo, start, changes):
    run = grpo(reward_funcs=[lambda prompts: [0.1] * len(prompts)], **changes)
    assert run.metric("grad_norm") == [0, 0]
    assert (saved(run.folder / "final") == start).all()


def test_dynamic_sampling_trains_on_full_steps_and_passes_over_no_prompt(grpo, caplog):
    run = grpo(**DYNAMIC | {"max_sampling_rounds": 8}, shuffle_dataset=False, max_steps=3)
    rows = [group.prompt.row for step in run.steps for group in step.groups]
    assert rows == [number % 20 for number in range(len(rows))]
    for step in run.steps:
        assert (step.advantages != 0).any(axis=1).sum() == step.metrics["dynamic_sampling/kept_groups"] == 5
        assert step.metrics["reward"] == pytest.approx(step.scores.total.mean())
    assert max(run.metric("dynamic_sampling/sampled_groups")) > 10
    assert "were flat in all" not in caplog.text
    assert grpo(**DYNAMIC | {"max_sampling_rounds": 2}, shuffle_dataset=False).metric("grad_norm")[0] == 0
    assert "Step 1 trains on 0 of 5 groups" in caplog.text


def test_dropped_groups_count_in_no_divisor(grpo, files, start):
    run = grpo(**DYNAMIC, max_steps=1, loss_type="grpo", advantage_func=lambda r: (r - r.mean()) / r.std())
    [step], model = run.steps, tiny.causal(tie_word_embeddings=True)
    kept = [(group, row) for group, row in zip(step.groups, step.advantages, strict=True) if row.any()]
    assert len(kept) < len(step.groups)
    for group, advantages in kept:
        for completion, advantage in zip(group.completions, advantages, strict=True):
            logprobs = oracles.token_logprobs(model, group.prompt.token_ids, completion.token_ids)
            (-advantage * logprobs.mean() / (4 * len(kept))).backward()
    assert run.metric("grad_norm") == pytest.approx([float(oracles.gradient(model).norm())], rel=1e-4)


@pytest.mark.parametrize("ahead", [{}, {"rollout.workers": 1, "max_staleness": 1}], ids=str)
def test_a_stopped_and_a_killed_run_draw_what_an_unbroken_one_does(grpo, start, tmp_path, ahead):
    settings = ADAM | DYNAMIC | ahead | {"max_steps": 5, "retire_pass_rate": 1.0, "save_steps": 1, "actors": True}
    with pytest.raises(Stopped):
        grpo(**settings, output_dir=tmp_path, callbacks=[stop_after(2)])
    grpo(**settings, output_dir=tmp_path, callbacks=[After({3: lambda: signal_worker(tmp_path, "policy")})])
    unbroken = grpo(**settings)
    assert_unharmed(tmp_path, unbroken.folder, start)
    assert column(tmp_path, "prompts/retired") == unbroken.metric("prompts/retired")
    assert column(tmp_path, "kind", "recoveries.jsonl") == ["died"]


def test_a_mastered_prompt_is_not_drawn_again(grpo):
    run = grpo(retire_pass_rate=1.0, max_steps=10, learning_rate=0)
    draws = Counter(group.prompt.content for step in run.steps for group in step.groups)
    assert {count for text, count in draws.items() if text.startswith("a ")} == {1}
    assert min(count for text, count in draws.items() if text.startswith("the ")) > 1


def test_sources_are_mixed_by_their_weights_whatever_their_sizes(grpo, tmp_path):
    names = [
        tiny.write_jsonl(tmp_path / f"{word}.jsonl", [{"prompt": f"{word} {other}"} for other in others])
        for word, others in (("we", tiny.WORDS.split()), ("a", ["film", "soup"]))
    ]
    run = grpo(dataset_name=names, dataset_weights=[1, 4], max_steps=3)
    assert [[group.prompt.content[0] for group in step.groups].count("a") for step in run.steps] == [4, 4, 4]
    assert run.metric("sources/1_a/reward") == [1, 1, 1]


def test_users_own_advantage_and_loss_come_from_a_file(grpo, start, tmp_path):
    (file := tmp_path / "own.py").write_text(OWN_FUNCTIONS)
    own = {"advantage_func": f"{file}:above_the_median", "loss_func": f"{file}:reinforce", "max_steps": 1}
    run, model = grpo(**own), tiny.causal(tie_word_embeddings=True)
    [step] = run.steps
    for group, scores in zip(step.groups, step.scores.total, strict=True):
        for completion, score in zip(group.completions, scores, strict=True):
            ids, count = [*group.prompt.token_ids, *completion.token_ids], len(completion.token_ids)
            logprobs = model(torch.tensor([ids])).logits[0, -count - 1 : -1].log_softmax(-1)
            picked, entropy = (
                logprobs[range(count), completion.token_ids.tolist()],
                -(logprobs.exp() * logprobs).sum(-1),
            )
            loss = -float(score > np.median(scores)) / count * picked - 0.1 * entropy
            (loss.sum() / step.metrics["completions/tokens"]).backward()
    assert run.metric("grad_norm") == pytest.approx([float(oracles.gradient(model).norm())], rel=1e-4)
    assert_agree(grpo(2, **own, **STREAMED), run, start)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"advantage_func": lambda rewards: rewards[:2]}, "one number for each"),
        ({"advantage_func": lambda rewards: rewards * np.inf}, "is finite unless"),
        ({"loss_func": lambda inputs: inputs.logprobs.sum()}, "must have the shape"),
        ({"loss_func": lambda inputs: inputs.old_logprobs}, "has no gradient"),
        ({"loss_func": lambda inputs: inputs.ref_logprobs - 1}, "The loss function `<lambda>` raised"),
    ],
)
def test_a_users_function_that_is_at_fault_is_named(grpo, changes, message):
    with pytest.raises(RunError, match=message):
        grpo(**changes)
