"""Pipelines of `prepare` stages, which need no Ray."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import yaml

from jobs import pipeline
from jobs.cli import main
from jobs.commands import SCHEMAS
from rloom.config.inference import EvaluateConfig
from rloom.config.loading import load_config
from rloom.pipeline.file import load_pipeline
from rloom.pipeline.flags import parse_pipeline_flags
from rloom.pipeline.makers import openings
from rloom.pipeline.stages import resolve
from rloom.runs.fingerprint import fingerprint_of
from tests import tiny

FUNCTIONS = """
import os

def suffixed(rows, suffix=""):
    for row in rows:
        yield {"text": row["text"] + suffix}
        if os.environ.get("BREAK_ON") == suffix:
            raise KeyError("broken")
"""


@pytest.fixture
def chain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("functions.py").write_text(FUNCTIONS)
    tiny.write_jsonl(Path("data.jsonl"), [{"text": "x"}, {"text": "y"}])
    stages = {
        "a": {"command": "prepare", "dataset_name": "${data}", "kwargs": {"suffix": "a"}},
        "b": {"command": "prepare", "dataset_name": "${a}/results.jsonl", "kwargs": {"suffix": "b$${a}"}},
        "c": {"command": "prepare", "dataset_name": "${data}"},
    }
    file = {"vars": {"data": "data.jsonl"}, "defaults": {"function": "functions.py:suffixed"}, "stages": stages}
    Path("chain.yaml").write_text(yaml.safe_dump(file))

    def run(overrides=None, file="chain.yaml"):
        summary = pipeline.run(file, overrides or {}).summary
        return "".join(name for name, stage in summary["stages"].items() if not stage["skipped"])

    return run


def texts(stage):
    return [row["text"] for row in tiny.read_jsonl(Path("runs/chain", stage, "results.jsonl"))]


def test_only_stages_whose_settings_or_inputs_changed_run_again_and_nothing_is_lost(chain):
    assert (chain(), texts("b")) == ("abc", ["xab${a}", "yab${a}"])
    assert chain() == chain(file="runs/chain/config.yaml") == ""
    assert (chain({"a.kwargs": {"suffix": "!"}}), texts("b")[0]) == ("ab", "x!b${a}")
    assert (chain(), texts("b")[0]) == ("", "xab${a}")
    shutil.copy("data.jsonl", "moved.jsonl")
    assert chain({"vars.data": "moved.jsonl"}) == ""
    assert chain({"a.skip_bad_rows": True}) == "a"  # its output is the same
    tiny.write_jsonl(Path("data.jsonl"), [{"text": "z"}, {"text": "y"}])
    assert (chain(), texts("b")[0]) == ("abc", "zab${a}")
    Path("functions.py").write_text(FUNCTIONS + "# edited\n")
    assert chain() == "abc"
    Path("runs/chain/b/results.jsonl").unlink()
    assert chain() == "b"


@pytest.mark.parametrize("table", ["text\nx\ny", "My rows\nValues;;\nOne;;Two\n;text;n\n0;x;1\n1;y;2"])
def test_a_tables_header_is_found_below_its_titles(chain, table):
    Path("data.csv").write_text(table)
    chain({"vars.data": "data.csv"})
    assert texts("a") == ["xa", "ya"]


def test_a_stage_that_failed_is_set_aside_and_done_again(chain, monkeypatch, capsys):
    monkeypatch.setenv("BREAK_ON", "b${a}")
    assert main(["pipeline", "--config", "chain.yaml"]) == 1
    assert "Stage `b`" in capsys.readouterr().err
    assert not Path("runs/chain/c").exists()
    monkeypatch.delenv("BREAK_ON")
    assert (chain(), len(texts("b"))) == ("bc", 2)
    [stopped] = Path("runs/chain").glob("b-*.stopped-1")
    assert len(tiny.read_jsonl(stopped / "results.jsonl")) == 1


def test_a_function_that_was_edited_runs_as_edited(chain):
    chain()
    Path("functions.py").write_text(FUNCTIONS.replace('row["text"] + suffix', 'suffix + row["text"] + "."'))
    assert (chain(), texts("a")) == ("abc", ["ax.", "ay."])


@pytest.mark.parametrize(
    ("last", "flags", "message"),
    [
        ({"command": "sft", "learnin_rate": 1}, "", "Stage `last`: Unknown key `learnin_rate`. Did you mean"),
        ({"command": "stf"}, "", "Did you mean `sft`?"),
        ({"command": "sft", "output_dir": "x"}, "", "chooses each stage's `output_dir`"),
        ({"command": "sft", "model_name_or_path": "m"}, "", "`dataset_name` is not set"),
        ({"command": "sft", "model_name_or_path": "${a}/final"}, "", "Name `${a}/results.jsonl`"),
        ({"command": "sft", "model_name_or_path": "./nowhere"}, "", "no file or folder"),
        ({"command": "prepare", "dataset_name": "${last}/results.jsonl"}, "", "does not come before"),
        ({"command": "prepare", "dataset_name": "${dat}"}, "", "Did you mean `data`?"),
        ({"command": "prepare", "dataset_name": "missing.jsonl"}, "", "no file or folder"),
        ({"command": "prepare", "function": "missing.py:f"}, "", "`function`: there is no file"),
        (
            {"command": "rloo", "model_name_or_path": "m", "reward_funcs": "a:b", "eval_reward_funcs": "missing.py:f"},
            "",
            "`eval_reward_funcs`: there is no file",
        ),
        ({"command": "prepare"}, "--vars.dta x", "Did you mean `data`?"),
        ({"command": "prepare"}, "--beta 1", "No stage has the key `beta`"),
        ({"command": "prepare"}, "--last.skip_bad_rows perhaps", "Stage `last`: `skip_bad_rows` is 'perhaps'"),
    ],
)
def test_a_mistake_in_the_last_stage_shows_before_the_first_runs(chain, capsys, last, flags, message):
    file = yaml.safe_load(Path("chain.yaml").read_text())
    file["stages"]["last"] = last
    Path("chain.yaml").write_text(yaml.safe_dump(file))
    assert main(["pipeline", "--config", "chain.yaml", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def test_flags_go_before_a_stage_its_included_file_and_the_defaults(tmp_path):
    (tmp_path / "own.yaml").write_text("max_steps: 2\nbatch_size: 2\nreward: {zero_stage: 2}\noutput_dir: elsewhere")
    defaults = {"model_name_or_path": "m", "max_steps": 1, "seed": 1, "policy": {"workers": 3}}
    stages = {"sft": None, "reward": {"config": str(tmp_path / "own.yaml"), "batch_size": 3, "seed": 3}}
    (tmp_path / "p.yaml").write_text(yaml.safe_dump({"defaults": defaults, "stages": stages}, sort_keys=False))
    flags = f"--config {tmp_path}/p.yaml --seed 4 --reward.workers 2 --sft.lora-target-modules q v --reward.use_peft"
    loaded = load_pipeline(SCHEMAS, *parse_pipeline_flags(SCHEMAS, flags.split()))
    sft, reward = (resolve(loaded, stage, {}) for stage in loaded.stages)
    assert (sft.seed, sft.max_steps, sft.policy.workers, sft.lora_target_modules, sft.use_peft) == (
        4,
        1,
        3,
        ["q", "v"],
        False,
    )
    assert (reward.seed, reward.max_steps, reward.batch_size, reward.use_peft) == (4, 2, 3, True)
    assert (reward.reward.workers, reward.reward.zero_stage) == (2, 2)


def test_an_identity_follows_an_adapters_base_and_a_users_module_but_not_the_layout(tmp_path, monkeypatch):
    for name in ("base", "adapter"):
        (tmp_path / name).mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": str(tmp_path / "base")})
    )
    monkeypatch.syspath_prepend(tmp_path)

    def identity(weights="w", code="c", **changes):
        (tmp_path / "base/model.safetensors").write_text(weights)
        (tmp_path / "mine.py").write_text(code)
        return fingerprint_of(
            load_config(EvaluateConfig, {"policies": tmp_path / "adapter", "reward_funcs": "mine:f"}, changes)
        )

    layout = {
        "policy.workers": 2,
        "reward.zero_stage": 3,
        "batch_size": 1,
        "output_dir": "x",
        "judge.timeout": 1,
        "seed": 42,
    }
    assert identity() == identity(**layout)
    for changed in (
        identity(weights="other"),
        identity(code="other"),
        identity(top_k=1),
        identity(**{"reward.dtype": "bfloat16"}),
    ):
        assert changed != identity()


def test_callables_that_differ_only_in_what_they_are_bound_to_have_other_identities():
    def scaled(factor):
        return lambda completions: [factor] * len(completions)

    class Scaled:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, completions):
            return [self.factor] * len(completions)

    def identities():
        functions = [
            make(factor) for make in (scaled, Scaled, lambda factor: partial(max, factor)) for factor in (1, 2)
        ]
        return [
            str(fingerprint_of(load_config(EvaluateConfig, {"reward_funcs": [f]})))
            for f in [*functions, partial(min, 1)]
        ]

    assert len(set(identities())) == 7
    assert identities() == identities()


def test_a_shared_split_reaches_only_the_jobs_that_it_is_for():
    defaults = {"dataset_name": "a/b", "reward_funcs": "a:b", "dataset_test_split": "dev", "eval_dataset_name": "a/c"}
    for shared, expected in (({}, None), ({"dataset_train_split": "more"}, "more")):
        loaded = load_pipeline(SCHEMAS, {"defaults": defaults | shared, "stages": {"sample": None, "evaluate": None}})
        sample, evaluate = (resolve(loaded, stage, {}) for stage in loaded.stages)
        assert (sample.dataset_name, sample.dataset_split) == ("a/b", expected)
        assert (evaluate.dataset_name, evaluate.dataset_split) == ("a/c", "dev")


def test_a_variables_flag_has_the_kind_of_its_value(tmp_path):
    (tmp_path / "p.yaml").write_text("vars: {a: true, b: 0.1, c: text, d: null, e: null}\nstages: {sft: }")
    flags = f"--config {tmp_path}/p.yaml --vars.a false --vars.b 1e-3 --vars.c 007 --vars.d 3 --vars.e no"
    assert load_pipeline(SCHEMAS, *parse_pipeline_flags(SCHEMAS, flags.split())).variables == {
        "a": False,
        "b": 0.001,
        "c": "007",
        "d": 3,
        "e": "no",
    }


def test_a_file_among_a_functions_arguments_is_an_input(chain):
    for text, redone in (("one", "abc"), ("one", ""), ("two", "c")):
        Path("words.txt").write_text(text)
        assert chain({"c.kwargs": {"suffix": "words.txt"}}) == redone


@pytest.mark.parametrize("name", ["progress/notes.txt", "summary.json", "config.yaml"])
def test_a_folder_with_the_users_own_files_is_refused(chain, capsys, name):
    Path("mine", name).parent.mkdir(parents=True)
    Path("mine", name).write_text("mine")
    assert main(["pipeline", "--config", "chain.yaml", "--output_dir", "mine"]) == 2
    assert "will not overwrite" in capsys.readouterr().err


def test_an_opening_and_its_rest_are_the_text():
    rows = [{"Chosen": "One two\nthree  four", "rejected": "One two"}, {"chosen": "One two five", "rejected": "a b c"}]
    made = [(row["prompt"], row["completion"]) for row in openings(rows, ["chosen", "rejected"], 2, distinct=True)]
    assert made == [("One two", "\nthree  four"), ("a b", " c")]
