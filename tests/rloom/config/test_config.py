import shlex

import pytest
import yaml

from rloom.config.flags import parse_flags
from rloom.config.loading import dump_config, load_config
from rloom.config.rloo import RlooConfig
from rloom.config.roles import Hardware, resolve_roles
from rloom.config.scoring import RewardFactory
from rloom.errors import UserError

LEAST = {"model_name_or_path": "m", "reward_model_name_or_path": "r"}


def from_flags(line, *under):
    return load_config(RlooConfig, *under, *parse_flags(RlooConfig, shlex.split(line), "rloom rloo", ""))


def test_flags_override_the_file_key_by_key_and_under_either_name(tmp_path):
    file = tmp_path / "c.yaml"
    file.write_text("learning_rate: 1e-5\nbeta: 0.5\npolicy:\n  workers: 2\n  zero_stage: 1\n")
    config = from_flags(f"--config {file} --policy.zero-stage=3 --kl_coef 0.1", LEAST)
    assert (config.learning_rate, config.beta, config.policy.workers, config.policy.zero_stage) == (1e-5, 0.1, 2, 3)


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("--use_peft", "use_peft", True),
        ("--shuffle_dataset false", "shuffle_dataset", False),
        ("--run_name 007", "run_name", "007"),
        ("--prompt_template '{}'", "prompt_template", "{}"),
        ("--reward_clip_range -1e-1 2", "reward_clip_range", (-0.1, 2)),
        ("--reward_clip_range '[-1, 2]'", "reward_clip_range", (-1, 2)),
        ("--stop_token '[END]' eos", "stop_token", ["[END]", "eos"]),
        ("--columns '{prompt: question}'", "columns", {"prompt": "question"}),
        ("--max_steps null", "max_steps", None),
        (
            "--reward_funcs a.py:f '{name: m:g, kwargs: {n: 3}}'",
            "reward_funcs",
            ["a.py:f", RewardFactory(name="m:g", kwargs={"n": 3})],
        ),
    ],
)
def test_a_flag_is_read_by_its_keys_type(line, key, value):
    config = from_flags(line, LEAST)
    assert getattr(config, key) == value
    assert load_config(RlooConfig, yaml.safe_load(dump_config(config))) == config == load_config(RlooConfig, config)


def test_a_command_of_trls_earlier_script_can_be_pasted(caplog):
    config = from_flags(
        "--dataset_name tldr --dataset_test_split validation --output_dir out --learning_rate 3e-6 --rloo_k 4 "
        "--num_ppo_epochs 2 --num_mini_batches 2 --per_device_train_batch_size 8 --gradient_accumulation_steps 4 "
        "--total_episodes 1000 --model_name_or_path base --sft_model_path sft --reward_model_path rm --kl_coef 0.03 "
        "--cliprange 0.1 --local_rollout_forward_batch_size 16 --missing_eos_penalty 1.0 --stop_token eos "
        "--response_length 53 --eval_strategy steps --num_sample_generations 4 --dataset_num_proc 2 "
        "--report_to none --policy.workers 3"
    )
    expected = {
        "model_name_or_path": "sft",
        "tokenizer_name_or_path": "base",
        "reward_model_name_or_path": "rm",
        "reward_append_eos": True,
        "num_generations": 4,
        "num_iterations": 2,
        "prompts_per_step": 48,
        "max_steps": 6,
        "beta": 0.03,
        "epsilon": 0.1,
        "max_completion_length": 53,
        "eval_steps": 0.25,
    }
    assert config.model_dump(include=set(expected)) == expected
    assert config.rollout.max_batch_size == 16
    aliases = (
        "sft_model_path reward_model_path rloo_k kl_coef cliprange num_ppo_epochs response_length total_episodes "
        "per_device_train_batch_size gradient_accumulation_steps eval_strategy num_sample_generations "
        "local_rollout_forward_batch_size dataset_num_proc"
    )
    assert [alias for alias in aliases.split() if alias not in caplog.text] == []
    # Resolved once: another worker count does not change the saved batch.
    assert load_config(RlooConfig, yaml.safe_load(dump_config(config)), {"policy.workers": 1}).prompts_per_step == 48


@pytest.mark.parametrize(
    ("settings", "eval_steps"),
    [
        ({"eval_strategy": False, "eval_steps": 5}, 0),
        ({"eval_strategy": "steps", "eval_steps": 5, "num_sample_generations": 10}, 5),
        ({"eval_strategy": "steps"}, 0.1),
        ({"eval_strategy": "epoch"}, "epoch"),
        ({"num_sample_generations": 0}, 0),
    ],
)
def test_the_evaluation_aliases_become_eval_steps(settings, eval_steps):
    assert load_config(RlooConfig, LEAST, settings).eval_steps == eval_steps


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rloo_k: 4\nnum_generations: 8", "Keep one of them"),
        ("per_device_train_batch_size: 3", "no multiple of num_generations"),
        ("per_device_train_batch_size: 4\nprompts_per_step: 9", "Keep one of them"),
        ("total_episodes: lots", "`total_episodes` is 'lots'"),
        ("policy:\n  worker: 2", "Did you mean `policy.workers`"),
        ("policy: 2", "settings of its own"),
        ("policy: {zero_stage: 2, offload: parameters}", "needs `zero_stage: 3`"),
        ("beta: 1\nbeta: 2", "line 2: .*`beta` is set twice"),
        ("beta: [1", "not valid YAML"),
        ("beta: .nan", "finite"),
        ("- beta", "holds no settings"),
        ("reward_funcs: [{nam: f}]", "Give `file.py:name`"),
        ("prompt_template: no slot", "exactly once"),
        ("max_staleness: 1", "Only dedicated samplers can run ahead"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(RlooConfig, LEAST, tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("settings", "hardware", "expected"),
    [
        ({}, Hardware(1), ("float32", 0, False)),
        ({}, Hardware(2), ("float32", 2, False)),
        ({}, Hardware(1, cuda=True, bfloat16=True), ("bfloat16", 2, True)),
        ({}, Hardware(1, cuda=True), ("float32", 0, True)),
        ({"policy.zero_stage": 0, "dtype": "bfloat16"}, Hardware(1), ("bfloat16", 1, False)),
        ({"policy.offload": True}, Hardware(1), ("float32", 2, False)),
        ({"policy.offload": "all"}, Hardware(1), ("float32", 3, False)),
    ],
)
def test_open_settings_follow_the_hardware(settings, hardware, expected):
    config = resolve_roles(load_config(RlooConfig, LEAST, settings), {"policy": hardware, "reward": Hardware(1)})
    assert (config.dtype, config.policy.zero_stage, config.gradient_checkpointing) == expected
    assert config.reward.dtype == "float32"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 300_000, "over the limit of 262,144 characters"),
        ("columns: " + "[" * 100_000, "deeper than the limit of 32 levels"),
        ("columns: &self [*self]", "deeper than the limit"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "100,000 values"),
        ("run_name: 2026-02-31", "not valid YAML"),
    ],
    ids=["size", "nesting", "cycle", "aliases", "date"],
)
def test_a_config_beyond_the_limits_is_refused(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(RlooConfig, tmp_path / "c.yaml")
