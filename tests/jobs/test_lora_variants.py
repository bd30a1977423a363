"""LoRA's dropout, rsLoRA and DoRA, and callbacks that steer. No layout or kill changes their result."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from jobs.training import load_settings
from rloom.algorithms.sft.algorithm import Sft
from rloom.config.loading import load_config
from rloom.config.sft import SftConfig
from rloom.errors import UserError
from rloom.models.dropout import LoraDropout
from rloom.runs.reports import Callback
from tests import oracles, tiny
from tests.demonstrations import TEXTS
from tests.jobs.interruptions import ADAM, assert_unharmed, column, signal_worker

pytestmark = pytest.mark.ray

LORA = {"use_peft": True, "lora_target_modules": "all-linear", "max_steps": 3, "learning_rate": 0.05}
SMALL_PASSES = {"max_tokens_per_microbatch": 9, "gradient_checkpointing": True}


@pytest.mark.parametrize("job", ["sft", "reward", "encoder"])
def test_lora_dropout_changes_the_gradient_and_the_layout_does_not(tune, train_reward, files, job):
    def run(workers, **changes):
        if job == "sft":
            return tune(workers, TEXTS, **LORA | changes, **{"policy.zero_stage": 3})[0].parent
        model = {"model_name_or_path": files.reward} if job == "encoder" else {}
        return train_reward(workers, **LORA | model | changes, **{"reward.zero_stage": 3}).folder

    one, plain, start = run(1, lora_dropout=0.3), run(1), oracles.saved(run(1, learning_rate=0) / "final")
    assert_unharmed(run(2, lora_dropout=0.3, **SMALL_PASSES), one, start)
    assert oracles.relative_error(oracles.saved(one / "final") - start, oracles.saved(plain / "final") - start) > 0.05


def test_dropout_acts_on_dora_too_and_only_within_a_step():
    model = get_peft_model(tiny.causal(), LoraConfig(use_dora=True, init_lora_weights=False)).eval()
    ids = torch.tensor([[1, 3, 5, 7]])
    plain, dropout = model(input_ids=ids).logits, LoraDropout(model, 0.5, 0, 4)
    with dropout.in_step(0):
        assert (model(input_ids=ids).logits - plain).abs().max() > 0.01
    assert torch.equal(model(input_ids=ids).logits, plain)


def test_dropout_drops_its_share_anew_for_each_position_layer_and_step():
    model = get_peft_model(tiny.causal(), LoraConfig(target_modules=["q_proj"]))
    dropout, ones = LoraDropout(model, 0.25, 0, 50), torch.ones(1, 50, 400)
    model(input_ids=torch.ones(1, 50, dtype=torch.long))
    assert dropout.apply(ones, "a") is ones
    masks = []
    for step, layer in [(0, "a"), (0, "b"), (1, "a")]:
        with dropout.in_step(step):
            masks.append(dropout.apply(ones, layer)[0])
    assert masks[0].unique().tolist() == pytest.approx([0, 4 / 3]) and masks[0].mean() == pytest.approx(1, abs=0.02)
    for other in (masks[1], masks[2], masks[0].roll(1, 0)):
        assert (masks[0] * other).mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("variant", ["use_rslora", "use_dora"])
def test_a_variant_takes_the_step_of_plain_peft_on_two_ranks(tune, files, variant):
    settings = LORA | {variant: True, "max_steps": 1, "learning_rate": 0.0, "batch_size": 100}
    start, _ = tune(1, TEXTS, **settings)
    final, _ = tune(2, TEXTS, **settings | {"learning_rate": 1.0}, **SMALL_PASSES)
    before, after = (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(files.policy), folder, is_trainable=True).eval()
        for folder in (start, final)
    )
    assert getattr(before.active_peft_config, variant)
    train = Sft(load_config(SftConfig, {"model_name_or_path": files.policy}), TEXTS).data.train
    oracles.sft_loss(before, train.samples(slice(None))).backward()
    assert oracles.relative_error(oracles.weights(before) - oracles.weights(after), oracles.gradient(before)) < 1e-4


def test_dora_is_refused_where_its_weights_would_be_sharded(tune):
    with pytest.raises(UserError, match="DoRA works with neither"):
        tune(1, TEXTS, **LORA, use_dora=True, **{"policy.zero_stage": 3})


def test_what_a_callback_has_asked_for_holds_after_a_recovery(tune, files, tmp_path):
    class Steering(Callback):
        def __init__(self, victim=None):
            self.heard, self._victim = [], victim

        def on_step_end(self, report):
            self.heard.append(report.step)
            self.control.should_save, self.control.should_training_stop = report.step == 1, report.step == 4
            self.control.should_evaluate = report.step in (2, 4)
            if report.step == 4 and self._victim:
                signal_worker(self._victim, "policy")

    settings, steering = ADAM | {"max_steps": 9, "batch_size": 2}, Steering(tmp_path)
    unbroken, _ = tune(1, TEXTS, TEXTS, [Steering()], **settings)
    _, summary = tune(2, TEXTS, TEXTS, [steering], output_dir=tmp_path, **settings)
    assert (steering.heard, summary["stopped_early"]) == ([1, 2, 3, 4], True)
    assert column(tmp_path, "steps_lost", "recoveries.jsonl") == [2]  # the fourth was not logged yet
    assert [loss is not None for loss in column(tmp_path, "eval_loss")] == [False, True, False, True]
    assert_unharmed(tmp_path, unbroken.parent, oracles.saved(Path(files.policy)))


def test_a_callbacks_stop_holds_when_the_job_is_run_again_until_the_run_is_extended(tune, tmp_path):
    class StopOnce(Callback):
        def on_step(self, report):
            self.control.should_training_stop = report.step == 2

    def steps(*callbacks, max_steps=4):
        return tune(1, TEXTS, None, callbacks, output_dir=tmp_path, max_steps=max_steps, save_steps=1)[1]["steps"]

    assert steps(StopOnce()) == steps() == 2
    assert not list(tmp_path.glob("final-*"))
    (tmp_path / "summary.json").unlink()  # as after a kill before the end
    assert steps() == 2
    assert steps(max_steps=5) == 5
    with pytest.raises(UserError, match="holds a run already"):
        load_settings(SftConfig, {"model_name_or_path": "name", "output_dir": tmp_path, "eval_only": True})
