import dataclasses

import pytest
from transformers import TrainingArguments
from trl import GRPOConfig

from rloom.algorithms.rl.setup import prepare
from rloom.config.grpo import GrpoConfig
from rloom.config.loading import load_config, takes
from rloom.config.rloo import RlooConfig
from rloom.errors import UserError

LEAST = {"model_name_or_path": "m", "reward_funcs": "a:b"}
TRLS = {
    field.name: field.default
    for field in dataclasses.fields(GRPOConfig)
    if field.name in GRPOConfig.__annotations__ and not hasattr(TrainingArguments, field.name)
}


def load(**settings):
    return load_config(GrpoConfig, LEAST, settings)


def test_every_key_of_trls_is_known_and_has_its_default():
    assert [key for key in TRLS if not takes(GrpoConfig, key)] == []
    ours = load()
    assert load(**TRLS).importance_cap == 3
    differing = {key for key, default in TRLS.items() if default is not None and getattr(ours, key, default) != default}
    assert differing == {"vllm_importance_sampling_mode"}
    assert (ours.num_generations_eval, load(num_generations=3).num_generations_eval) == (8, 3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}, (2, 1)),
        ({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "steps_per_generation": 8}, (4, 4)),
        ({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 8, "steps_per_generation": 2}, (4, 1)),
        ({"per_device_train_batch_size": 8, "generation_batch_size": 48, "policy.workers": 2}, (6, 3)),
        ({"generation_batch_size": 64}, (8, 8)),
    ],
)
def test_trls_batch_keys_give_the_prompts_and_the_updates_of_a_step(settings, expected):
    config = load(**settings)
    assert (config.prompts_per_step, config.num_mini_batches) == expected


def test_trls_older_spellings_are_read():
    config = load(loss_type="bnpo", scale_rewards=False, vllm_importance_sampling_clip_max=3)
    assert (config.loss_type, config.scale_rewards, config.importance_cap) == ("dapo", "none", 3)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"loss_type": "cispo", "epsilon_high": 0.28}, "Set 1.28"),
        ({"loss_type": "sapo", "delta": 2}, "`delta` has no effect"),
        ({"sapo_temperature_pos": 2}, "or use `sapo`"),
        ({"loss_type": "vespo"}, "nearest is `loss_type: cispo`"),
        ({"normalize_advantages": True}, "`scale_rewards: batch`"),
        ({"advantage_func": "a:b", "scale_rewards": "none"}, "`scale_rewards` has no effect"),
        ({"multi_objective_aggregation": "normalize_then_sum", "missing_eos_penalty": 1}, "into a reward function"),
        ({"min_p": 0.1}, "nearest is `top_p`"),
        ({"generation_batch_size": 20}, "multiple of num_generations 8"),
        ({"dataset_name": ["a", "b"], "dataset_weights": [1]}, "has 1 entries"),
    ],
)
def test_a_contradiction_is_refused_with_what_works(settings, advice):
    with pytest.raises(UserError, match=advice):
        load(**settings)


@pytest.mark.parametrize(
    ("schema", "settings", "message"),
    [
        (RlooConfig, {"loss_type": "dapo"}, "`rloom grpo` has it"),
        (GrpoConfig, {"loss_type": "ppo"}, "the losses are: "),
        (GrpoConfig, {"loss_func": "absent.py:f"}, "`loss_func`: there is no file"),
        (GrpoConfig, {"advantage_func": lambda rewards, values: rewards}, "needs `values`"),
    ],
)
def test_an_objective_that_does_not_exist_is_refused_before_any_model_is_looked_up(schema, settings, message):
    with pytest.raises(UserError, match=message):
        prepare(load_config(schema, LEAST, settings))
