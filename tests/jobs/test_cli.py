import subprocess
import sys

import pytest

from jobs.cli import main
from jobs.commands import JOB_SCHEMAS
from tests import tiny


@pytest.fixture
def config(base, tmp_path):
    (tmp_path / "config.yaml").write_text("".join(f"{key}: {value}\n" for key, value in base.items()))
    return ["rloo", "--config", str(tmp_path / "config.yaml"), "--output_dir", str(tmp_path / "run")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--learnin_rate 1", "Unknown key `learnin_rate`. Did you mean `learning_rate`?"),
        ("--zero_stage 3", "Did you mean `policy.zero_stage`?"),
        ("--num_generations 1", "needs at least 2"),
        ("--max_steps many", "`max_steps` is 'many'"),
        ("--max_steps", "expected one argument"),
        ("--model_name_or_path ./nowhere", "there is no folder"),
        ("--model_name_or_path nobody/nothing", "cannot load nobody/nothing"),
        ("--model_name_or_path {reward}", "not a causal language model"),
        ("--reward_model_name_or_path {policy}", "no trained scoring head"),
        ("--reward_label POSITIVE", "has LABEL_0"),
        ("--reward_input chat", "has no chat template"),
        ("--reward_funcs missing.py:f", "there is no file"),
        ("--reward_weights 1 2", "2 entries for 1 rewards"),
        ("--dataset_name missing.jsonl", "There is no file or folder"),
        ("--dataset_name {prompts}.gz", "Did you mean `prompts.jsonl`?"),
        ("--dataset_name nobody/nothing", "taken for a Hub id"),
        ("--dataset_test_split validation", "has only 'train'"),
        ("--max_completion_length 64", "leaves no room for a prompt"),
        ("--max_prompt_length 1", "the shortest has 2. Shorten the prompts"),
        ("--stop_token_id 999", "ids run from 0"),
        ("--load_in_4bit", "use_peft: true"),
        ("--use_peft --load_in_8bit --policy.zero_stage 3", "cannot shard int8"),
        ("--reference.workers 0", "only a LoRA policy"),
        ("--reference.zero_stage 2", "A frozen model"),
        ("--merge_lora", "`merge_lora` needs an adapter"),
        ("--report_to wandb", "needs the extra `wandb`"),  # tests/conftest.py hides it
        ("--report_to tensorbord", "Did you mean `tensorboard`?"),
        ("--hub_model_id a/b/c", "Give `name` or `owner/name`"),
        ("--hub_token x", "Put the token in HF_TOKEN"),
        ("--output_dir {prompts}/run", "not a writable folder"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_before_anything_starts(config, files, tmp_path, capsys, flags, message):
    assert main([*config, *flags.format(**vars(files)).split()]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "Traceback" not in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--beta 0.1", "`beta` is a key of `rloom rloo`, not of `rloom reward`."),
        ("--policy.zero_stage 3", "Did you mean `reward.zero_stage`?"),
        ("--batch_size 4 --per_device_train_batch_size 2", "but `batch_size` is set to 4"),
        ("--dataset_name {prompts}", "the columns ['prompt'] fit no layout"),
        ("--compute_metrics math:nothing", "`compute_metrics`: math has no `nothing`"),
        ("--add_sep_token --reward_input pair", "needs `reward_input: concat`"),
        ("--eval_dataset_size 5", "leaves none to train on"),
        ("--eval_dataset_name a/dev.jsonl b/dev.csv", "have the same name"),
        ("--load_in_8bit", "use_peft: true"),
    ],
)
def test_a_mistake_in_reward_training_exits_2_too(reward_base, files, tmp_path, capsys, flags, message):
    settings = [str(part) for key, value in reward_base.items() for part in (f"--{key}", value)]
    assert main(["reward", *settings, "--output_dir", str(tmp_path / "run"), *flags.format(**vars(files)).split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("score --dataset_name {prompts}", "There is no reward"),
        ("score --reward_funcs a:b", "`dataset_name` is not set"),
        ("score --reward_funcs a:b --dataset_name {prompts}", "fit no layout"),
        ("score --reward_funcs a:b --dataset_name {prompts} --dataset_test_split dev", "has only 'train'"),
        ("sample --reward_funcs a:b --dataset_name {prompts}", "Set `model_name_or_path` to draw candidates"),
        ("sample --reward_funcs a:b --model_name_or_path {policy} --temperature 0", "the same completion each time"),
        ("sample --reward_funcs a:b --dataset_name {prompts} --model_name_or_path {policy}", "leaves no room"),
        ("evaluate --policies {policy}", "Nothing scores the answers"),
        ("evaluate --judge.url http://localhost:1", "both `judge.url` and `judge.model`"),
        ("evaluate --reward_funcs a:b --policies a/final b/a", "the same name"),
        ("evaluate --reward_funcs a:b --policies a={reward}", "`policies.a`"),
        ("evaluate --reward_funcs a:b --dataset_name {prompts}", "nothing to evaluate"),
        (
            "evaluate --reward_funcs a:b --dataset_name {prompts} --reference_columns gold",
            "no row has an answer in `gold`",
        ),
        ("sft --model_name_or_path {reward}", "not a causal language model"),
        ("pipeline", "`--config` is not set"),
    ],
)
def test_a_mistake_in_the_other_jobs_exits_2_too(files, tmp_path, capsys, flags, message):
    assert main([*flags.format(**vars(files)).split(), "--output_dir", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_reference_with_another_vocabulary_is_refused(config, tmp_path, capsys):
    other = tiny.save(tmp_path / "other", tiny.causal(), tiny.encoder_tokenizer())
    assert main([*config, "--reference.model_name_or_path", other]) == 2
    assert "lacks the policy's vocabulary" in capsys.readouterr().err


def test_an_unknown_command_gets_the_nearest_one(capsys):
    assert main(["rlo"]) == 2
    assert "Did you mean `rloo`?" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["rloo", "--help"],
        ["report", "--help"],
        ["doctor", "--help"],
        ["pipeline", "--config", "none.yaml"],
        *([name, "--seed", "x"] for name in (*JOB_SCHEMAS, "demo")),
    ],
)
@pytest.mark.ray  # it starts a process
def test_help_and_config_errors_wait_for_neither_torch_nor_ray(arguments):
    script = (
        "import atexit, sys; from jobs.cli import main; "
        "atexit.register(lambda: print('heavy:', {'torch', 'ray'} & sys.modules.keys())); main()"
    )
    output = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True).stdout
    assert output.endswith("heavy: set()\n")
