"""The layout does not change a reward model."""

from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from tests import oracles, preferences, tiny
from tests.oracles import saved

pytestmark = pytest.mark.ray

SHARDED = {"reward.zero_stage": 3, "max_tokens_per_microbatch": 9}  # rows are split, and ranks have unequal work
ONE_AND_TWO = pytest.mark.parametrize(("workers", "layout"), [(1, {}), (2, SHARDED)], ids=["one", "two at stage 3"])
load = AutoModelForSequenceClassification.from_pretrained


def assert_took_the_step(run, model, loss):
    loss.backward()
    assert run.metric("loss") == pytest.approx([loss.item()], rel=1e-5)
    moved = oracles.weights(model) - oracles.weights(load(run.folder / "final"))
    assert oracles.relative_error(moved, oracles.gradient(model)) < 1e-4


@ONE_AND_TWO
def test_pairs_with_margin_and_centring_take_trls_step(train_reward, reward_base, tmp_path, workers, layout):
    run = train_reward(workers, center_rewards_coefficient=0.1, **layout)
    assert_took_the_step(
        run, *preferences.trl_loss(reward_base["model_name_or_path"], preferences.PAIRS, 0.1, tmp_path)
    )


@ONE_AND_TWO
def test_lists_and_apo_rows_take_the_step_worked_out_pair_by_pair(train_reward, reward_base, workers, layout):
    run = train_reward(workers, preferences.LISTS, **preferences.WEIGHTS, **layout)
    model = load(reward_base["model_name_or_path"])
    loss = preferences.list_loss(model, tiny.word_tokenizer(), preferences.LISTS, preferences.WEIGHTS)
    assert_took_the_step(run, model, loss)


def assert_agree(train_reward, settings, *layouts):
    """Returns the last run."""
    start = saved(train_reward(1, **settings | {"learning_rate": 0}).folder / "final")
    expected = train_reward(1, **settings)
    for layout in layouts:
        run = train_reward(2, **settings, **layout)
        np.testing.assert_allclose(run.metric("grad_norm"), expected.metric("grad_norm"), rtol=1e-4)
        assert oracles.saved_shapes(run.folder / "final") == oracles.saved_shapes(expected.folder / "final")
        moved = saved(expected.folder / "final") - start
        assert oracles.relative_error(saved(run.folder / "final") - start, moved) < 1e-3
    return run


@pytest.mark.parametrize("clipping", [0, 0.05])
def test_every_stage_trains_the_same_model_from_a_new_head(train_reward, files, clipping):
    # The epoch's last step has one row for two ranks.
    settings = {"model_name_or_path": files.policy, "batch_size": 4, "max_steps": 3, "max_grad_norm": clipping}
    stages = [{"reward.zero_stage": stage} for stage in range(4)]
    offloaded = SHARDED | {"reward.offload": True, "gradient_checkpointing": True}
    assert_agree(train_reward, settings | {"optim": "adamw_torch_fused", "learning_rate": 1e-3}, *stages, offloaded)


@pytest.fixture(scope="module")
def backbones(files, tmp_path_factory):
    folder, encoder = tmp_path_factory.mktemp("backbones"), tiny.encoder_tokenizer()
    masked = AutoModelForMaskedLM.from_config(tiny.classifier(num_labels=2).config)
    return {
        "causal": files.policy,
        "padded causal": tiny.save(folder / "padded", tiny.causal("nemotron"), tiny.word_tokenizer()),
        "encoder without pooler": tiny.save(folder / "masked", masked, encoder),
        "encoder of three classes": tiny.save(folder / "classes", tiny.classifier(num_labels=3), encoder),
    }


@pytest.mark.parametrize("method", ["full", "LoRA", "QLoRA"])
@pytest.mark.parametrize("backbone", ["causal", "padded causal", "encoder without pooler", "encoder of three classes"])
def test_any_backbone_trains_alike_when_sharded_and_scores_alike_in_rloo(
    train_reward, train, backbones, backbone, method
):
    lora = {"use_peft": True, "lora_target_modules": "all-linear", "load_in_4bit": method == "QLoRA"}
    settings = {"model_name_or_path": backbones[backbone], "max_steps": 2, "learning_rate": 0.05, "max_length": 12}
    settings |= {} if method == "full" else lora
    final = str(assert_agree(train_reward, settings, SHARDED).folder / "final")

    # Other processes, with another seed and another layout, load the model and score their own samples.
    [step] = train(2, reward_model_name_or_path=final, max_steps=1, seed=7, **{"reward.zero_stage": 3}).steps
    texts = [[completion.text for completion in group.completions] for group in step.groups]
    rows = [
        {"prompt": group.prompt.content, "responses": own, "scores": list(range(len(own)))}
        for group, own in zip(step.groups, texts, strict=True)
    ]
    [evaluation] = train_reward(1, None, rows, **settings).evaluations[-1:]
    np.testing.assert_allclose(step.scores.total.flatten(), evaluation.scores["eval"], atol=1e-4)
    assert (Path(final) / "adapter_config.json").exists() == (method != "full")


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_three_pairs_count_as_three_on_any_number_of_workers(train_reward, reward_base, workers):
    model, tokenizer = load(reward_base["model_name_or_path"]), tiny.word_tokenizer()
    rows = []
    for row, right in zip(preferences.PAIRS, (True, True, False), strict=False):
        texts = [row["prompt"] + row[side] for side in ("chosen", "rejected")]
        texts.sort(key=lambda text: preferences.score_alone(model, tokenizer, text).item(), reverse=right)
        rows.append(dict(zip(("chosen", "rejected"), texts, strict=True)))
    summary = train_reward(workers, None, rows, learning_rate=0, **{"reward.zero_stage": 3}).summary
    assert (summary["eval_pairs"], summary["eval_accuracy"]) == (3, pytest.approx(2 / 3))


@pytest.mark.parametrize("stage", [1, 3])
def test_bfloat16_on_two_workers_follows_float32(train_reward, stage):
    run, expected = train_reward(2, dtype="bfloat16", **{"reward.zero_stage": stage}), train_reward(1)
    np.testing.assert_allclose(run.metric("grad_norm"), expected.metric("grad_norm"), rtol=0.1)
