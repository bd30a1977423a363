"""`rloom check`, which starts no worker and loads no weights."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jobs.cli import main
from tests import dialects, tiny
from tests.demonstrations import chat

GSM8K = "rloom.rewards.gsm8k:gsm8k_reward"
REWARDS = """
def constant(completions, **_):
    return [1.0] * len(completions)
def boxed(completions, answer, **_):
    return [float(text == "\\\\boxed{" + gold + "}") for text, gold in zip(completions, answer)]
def first_word(completions, **_):
    return [len(text.split()[0]) for text in completions]
"""


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    """Run the command in a folder with a chat model that has no weights. Returns its exit code and all it printed."""
    monkeypatch.chdir(tmp_path)
    for name, model in (("model", tiny.causal()), ("reward", tiny.classifier("llama"))):
        model.config.architectures = [type(model).__name__]
        tiny.save(tmp_path / name, model.config, tiny.word_tokenizer(chat=True))
    (tmp_path / "rewards.py").write_text(REWARDS)

    def run(line, rows=None):
        if rows:
            tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        code = main(["check", *shlex.split(line), *["--dataset_name", "rows.jsonl"] * bool(rows)])
        return code, "".join(capsys.readouterr())

    return run


def test_it_shows_what_sft_reads_skips_and_learns(check, tmp_path):
    rows = [{"messages": chat("a", "good", "film", "is"), "id": 1, "label": good} for good in (True, False)]
    rows[0]["messages"][1]["weight"], rows[0]["messages"][3]["reasoning_content"] = 0, "the"
    (tmp_path / "data").mkdir()
    for name in ("train.jsonl", "spare.jsonl"):
        tiny.write_jsonl(tmp_path / "data" / name, rows)
    code, text = check("sft --model_name_or_path model --dataset_name data")
    assert code == 0
    for expected in (
        "2 rows, 1 used",
        "train.jsonl: 2 rows as conversations, from messages, label",
        "Columns not read: id",
        f"Files not read: {tmp_path / 'data/spare.jsonl'}",
        "Rows skipped: 1 labelled_bad",
        "Rows that lose a part: 1 reasoning",
        "<s> user a</s> assistant good</s> user film</s> assistant⟦ is</s>⟧",
        "Warning: In 1 of 2 rows, the model is not given reasoning",
    ):
        assert expected in text
    assert ["learned", "tokens", *["2"] * 6] in [line.split() for line in text.splitlines()]
    assert not (tmp_path / "runs").exists()


def test_it_shows_both_texts_of_a_pair_with_their_tools(check, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for t in tools %}{{ t.function.name }} {% endfor %}" + tiny.CHAT_TEMPLATE)
    row = {"prompt": chat("we"), "chosen": "liked", "rejected": "hated", "tools": [{"name": "soup"}]}
    code, text = check("reward --model_name_or_path model --chat_template_path t.jinja", [row])
    assert (code, text.count("soup"), "score 1 (" in text, "Warning" in text) == (0, 2, True, False)


def test_rewards_are_tried_on_a_gold_answer_and_on_a_blank(check):
    rows = [{"prompt": "we", "answer": str(number)} for number in range(3)]
    flags = f"--model_name_or_path model --max_completion_length 4 --reward_funcs {GSM8K}"
    code, text = check(f"rloo {flags} rewards.py:constant rewards.py:boxed --reward_model_name_or_path reward", rows)
    table = [line.split()[:4] for line in text.splitlines()]
    assert code == 0
    assert ["gsm8k_reward", "1", "0", "`answer`"] in table
    assert ["boxed", "1", "0", "`\\boxed{}`"] in table
    assert [line.split()[1] for line in text.splitlines() if "like a blank" in line] == ["`constant`"]
    assert "Row 0 for the reward model" in text
    assert "set `columns: {instruction: prompt}`" in text
    assert "plain text" not in check(f"rloo {flags} --columns '{{instruction: prompt}}'", rows)[1]


@pytest.mark.parametrize("job", ["score", "sample", "sample --model_name_or_path model", "evaluate --policies model"])
def test_the_jobs_that_train_nothing_are_checked_too(check, job):
    flags = f"{job} --reward_funcs {GSM8K} --columns '{{answer: truth}}'" + " --max_completion_length 4" * (" " in job)
    code, text = check(flags, [{"prompt": "we", "completion": " liked", "truth": "4"}])
    assert (code, "Prompt of row 0" in text) == (0, True)
    assert ["gsm8k_reward", "1", "0", "`answer`"] in [line.split() for line in text.splitlines()]


@pytest.mark.parametrize("model", ["model", "./missing"])
def test_all_that_would_stop_the_job_is_named_at_once(check, tmp_path, model):
    (tmp_path / "used").mkdir()
    (tmp_path / "used/metrics.jsonl").touch()
    (tmp_path / "job.yaml").write_text("betta: 1\nnum_generations: 1\nmax_completion_length: 4")
    rows = [{"prompt": "we"}, {"prompt": 5}, {"prompt": [{"role": "narrator", "content": "a"}]}]
    code, text = check(
        f"rloo --config job.yaml --model_name_or_path {model} --lerning_rate 1 --temperature hot --output_dir used "
        f"--reward_model_name_or_path ./lost --reward_funcs rewards.py:first_word rewards.py:absent {GSM8K}",
        rows,
    )
    causes = [
        "Unknown key `betta`",
        "Unknown key `lerning_rate`",
        "`num_generations`",
        "`temperature`",
        f"{tmp_path / 'used'}",
        "`reward_model_name_or_path`: there is no folder",
        "line 2: `prompt` must be text",
        "line 3: in `prompt`, the role 'narrator' is unknown",
        "`first_word`, on rows 0",
        "has no `absent`",
        "`gsm8k_reward` needs `answer`",
        *["`model_name_or_path`: there is no folder"] * (model != "model"),
    ]
    assert (code, [text.count(cause) for cause in causes]) == (2, [1] * len(causes))
    assert f"\n{len(causes)}. " in text and f"\n{len(causes) + 1}. " not in text


def test_each_broken_file_is_named(check, tmp_path):
    (tmp_path / "a.csv").write_text('prompt,completion\n"we')
    (tmp_path / "b.jsonl").write_text('{"riddle": "we"}')
    code, text = check("sft --model_name_or_path model --dataset_name a.csv b.jsonl c.jsonl")
    assert (code, "not valid CSV" in text, "fit no layout" in text, "There is no file" in text) == (2, True, True, True)


def test_a_folder_with_another_run_would_stop_the_job(check, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/released/sft/stopped", tmp_path / "run")
    code, text = check("sft --model_name_or_path model --output_dir run", [{"text": "we"}])
    assert (code, "is from a run that differs from this one" in text) == (2, True)


def test_a_rows_text_cannot_drive_the_terminal(check, tmp_path):
    dialects.byte_tokenizer("qwen2_5").save_pretrained(tmp_path / "model")
    config = json.loads((tmp_path / "model/config.json").read_text())
    (tmp_path / "model/config.json").write_text(json.dumps(config | {"vocab_size": 300}))
    code, text = check("sft --model_name_or_path model", [{"prompt": "[red]\x1b[2Jé", "completion": "ж"}])
    assert (code, "[red]\\x1b[2Jé⟦ж</s>⟧" in text) == (0, True)


@pytest.mark.slow
def test_it_does_not_import_ray(check, tmp_path):
    tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "we", "answer": "4"}])
    script = "import sys; from jobs.cli import main; sys.exit(main(sys.argv[1:]) or 'ray' in sys.modules)"
    flags = f"check rloo --model_name_or_path model --dataset_name rows.jsonl --reward_funcs {GSM8K}"
    command = [sys.executable, "-c", script, *flags.split(), "--max_completion_length", "4"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    assert subprocess.run(command, env=environment, capture_output=True, timeout=120).returncode == 0


def test_a_late_prompt_that_only_the_reward_models_template_refuses_stops_the_job(check, tmp_path):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    template = tmp_path / "reward/chat_template.jinja"
    template.write_text(refusal + template.read_text())
    rows = [{"prompt": chat("a")}] * 5 + [{"prompt": [{"role": "system", "content": "the"}, *chat("a")]}]
    code, text = check(
        "rloo --model_name_or_path model --reward_model_name_or_path reward --max_completion_length 4", rows
    )
    assert code == 2
    assert "No system role" in text
    assert "The prompt has the turns system, user" in text
