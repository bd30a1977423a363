"""Every field of TRL's configs is honoured, translated, noted as having no effect, or refused with a reason."""

import dataclasses
import math
import shlex

import pytest
import torch
import trl

from jobs.cli import main
from jobs.commands import JOB_SCHEMAS, SCHEMAS
from rloom.config.flags import parse_flags
from rloom.config.loading import load_config, takes
from rloom.engine.engine import build_schedule
from rloom.errors import UserError

CONFIGS = {"grpo": "GRPO", "rloo": "RLOO", "sft": "SFT", "reward": "Reward", "dpo": "DPO", "distill": "Distillation"}
LEAST = {
    "grpo": {"reward_funcs": "a:b"},
    "rloo": {"reward_funcs": "a:b"},
    "distill": {"teacher_model_name_or_path": "t"},
}


def config_of(command, flags):
    schema = SCHEMAS[command]
    return load_config(
        schema, {"model_name_or_path": "m"}, LEAST.get(command, {}), *parse_flags(schema, shlex.split(flags), "", "")
    )


@pytest.mark.parametrize("command", CONFIGS)
def test_every_field_is_known_and_all_defaults_together_load_with_one_note(command, caplog):
    classes = getattr(trl, f"{CONFIGS[command]}Config"), trl.ModelConfig, trl.ScriptArguments
    defaults = {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for own in classes
        for field in dataclasses.fields(own)
        if field.init
    }
    assert len(defaults) > 130
    assert [key for key in defaults if not takes(SCHEMAS[command], key)] == ["hub_token"]
    with pytest.raises(UserError, match="Put the token in HF_TOKEN"):
        config_of(command, "--hub_token x")
    del defaults["hub_token"]
    config = load_config(SCHEMAS[command], defaults, {"model_name_or_path": "m"}, LEAST.get(command, {}))
    assert (config.max_steps, config.learning_rate) == (None, defaults["learning_rate"])
    assert caplog.text.count("have no effect") == 1


@pytest.mark.parametrize(
    ("command", "flags", "expected"),
    [
        ("sft", "--bf16 --dtype float32 --max_steps -1", {"dtype": "bfloat16", "max_steps": None}),
        ("sft", "--bf16 False", {"dtype": "float32"}),
        ("dpo", "--torch_dtype bfloat16 --bf16 false --no_remove_unused_columns", {"dtype": "bfloat16"}),
        ("dpo", "--model_init_kwargs '{revision: v2, use_cache: false}'", {"model_revision": "v2"}),
        ("dpo", "--lora_dropout 0.1 --disable_dropout", {"lora_dropout": 0}),
        ("reward", "--lora_dropout 0.1 --warmup_ratio 0.03", {"lora_dropout": 0.1, "warmup_steps": 0.03}),
        (
            "sft",
            "--dataset_text_field body --no_shuffle_dataset",
            {"columns": {"text": "body"}, "shuffle_dataset": False},
        ),
        ("sft", "--load_in_4bit --bnb_4bit_quant_type fp4 --use_bnb_nested_quant", {"quantization": "4bit-fp4-nested"}),
        ("rloo", "--steps_per_generation 4", {"prompts_per_step": 16, "num_mini_batches": 4}),
        ("distill", "--per_device_train_batch_size 4", {"prompts_per_step": 4, "num_generations": 1}),
        (
            "grpo",
            "--reward_funcs accuracy_reward my.own.one",
            {"reward_funcs": ["trl.rewards:accuracy_reward", "my.own:one"]},
        ),
    ],
)
def test_a_flag_of_trls_means_the_same_here(command, flags, expected):
    config = config_of(command, flags)
    assert {key: getattr(config, key) for key in expected} == expected


def test_all_unknown_keys_are_named_at_once_and_only_a_close_one_is_suggested():
    with pytest.raises(UserError) as refusal:
        config_of("grpo", "--lerning_rate 1 --bf8 --seed 1 --banana")
    assert str(refusal.value).splitlines() == [
        "Unknown key `lerning_rate`. Did you mean `learning_rate`?",
        "Unknown key `bf8`.",
        "Unknown key `banana`.",
    ]


def test_a_share_of_warm_up_and_a_minimum_rate_shape_the_schedule():
    settings = {"max_steps": 10, "warmup_steps": 0.15, "learning_rate": 1.0, "lr_scheduler_type": "cosine_with_min_lr"}
    config = load_config(SCHEMAS["sft"], {"model_name_or_path": "m", "lr_scheduler_kwargs": {"min_lr": 0.2}}, settings)
    schedule = build_schedule(torch.optim.SGD([torch.zeros(1)], lr=1.0), config, 1)
    expected = [0, 0.5, *(0.2 + 0.4 * (1 + math.cos(math.pi * step / 8)) for step in range(9))]
    assert list(map(schedule, range(11))) == pytest.approx(expected)
    with pytest.raises(UserError, match="needs `min_lr` or `min_lr_rate`"):
        config_of("sft", "--lr_scheduler_type cosine_with_min_lr")


@pytest.mark.parametrize("command", JOB_SCHEMAS)
def test_help_opens_with_a_valid_example_and_the_common_keys(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    opening, _, rest = capsys.readouterr().out.partition("Common keys:")
    example = shlex.split(opening.partition("Example:")[2].partition("\n\n")[0].replace("\\\n", ""))
    assert example[:2] == ["rloom", command] and "--dataset_name" in rest.partition("\n\n")[0]
    assert load_config(SCHEMAS[command], *parse_flags(SCHEMAS[command], example[2:], "", "")).dataset_name
