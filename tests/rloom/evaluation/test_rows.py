"""How `sample` and `evaluate` read a row. Making a job starts no worker."""

import pytest

from jobs.evaluate import Evaluation
from jobs.sample import RejectionSampling
from rloom.algorithms.sft.algorithm import prepare
from rloom.config.inference import EvaluateConfig, SampleConfig
from rloom.config.loading import load_config
from rloom.config.sft import SftConfig
from rloom.errors import UserError
from rloom.runs import resuming
from rloom.runs.folder import RUN_RECORD, RunFolder
from tests import tiny
from tests.demonstrations import chat

LEAST = {"reward_funcs": "a:b", "max_completion_length": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = tiny.word_tokenizer()
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("{% for m", "{{ ' soup ' if tools }}{% for m")
    return tiny.save(tmp_path_factory.mktemp("chat"), tiny.causal(), tokenizer)


def items(model, rows, **settings):
    return list(Evaluation(load_config(EvaluateConfig, LEAST, {"policies": model}, settings), rows).data.items)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "we", "messages": chat("we", "liked")},
        {"system": "good", "prompt": "we", "response": "liked"},
        {"system": "good", "messages": chat("we", "liked")},
        {"messages": chat("we", "liked"), "tools": [{"name": "f"}]},
        {"instruction": "we", "context": "the film", "response": "liked"},
        {"conversations": '[{"from": "human", "value": "we"}, {"from": "gpt", "value": "liked"}]'},
    ],
)
def test_a_policy_is_asked_what_sft_taught_it_to_answer(model, row):
    [sample] = prepare(load_config(SftConfig, {"model_name_or_path": model}), [row])[1].train.samples([0])
    [item] = items(model, [row])
    assert item.token_ids[0].tolist() == sample.token_ids[~sample.loss_mask].tolist()
    assert list(item.gold_answers.values()) == ["liked"]


def test_an_answer_that_is_labelled_bad_is_no_reference(model):
    rows = [{"prompt": "we", "completion": " liked", "label": label} for label in (True, False)]
    assert [item.gold_answers for item in items(model, rows)] == [{"completion": " liked"}, {}]


def test_a_skipped_row_keeps_its_number(model, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "we"}\n{"prompt\n{"prompt": ""}\n{"prompt": "it"}\n')
    found = items(model, None, dataset_name=tmp_path / "rows.jsonl", skip_bad_rows=True)
    assert [item.example.number for item in found] == [0, 3]


def test_samples_carry_no_column_that_would_change_their_layout(model):
    row = {"prompt": "we", "chosen": " liked", "rejected": " hated", "chosen_ids": [1], "rejected_ids": [2], "id": 5}
    [item] = RejectionSampling(load_config(SampleConfig, LEAST, {"model_name_or_path": model}), [row]).data.items
    assert item.values == {"id": 5}


def test_a_finished_run_is_no_answer_to_other_settings_even_without_its_progress_files(tmp_path):
    config, unstated = load_config(SampleConfig, LEAST, {"dtype": "bfloat16"}), {"command": "sample"}
    stated = unstated | {"dtype": "bfloat16"}
    resuming.start_or_resume(RunFolder(tmp_path), config, stated)
    (tmp_path / "summary.json").write_text("{}")
    resuming.check_same_run(tmp_path, config, stated)
    for fingerprint, message in ((unstated, "dtype: bfloat16 -> unset"), (stated | {"seed": 1}, "seed: unset -> 1")):
        with pytest.raises(UserError, match=message):
            resuming.check_same_run(tmp_path, config, fingerprint)


def test_a_job_of_the_first_release_goes_on_by_force_if_only_the_reading_of_its_rows_differs(tmp_path):
    old = {"command": "sample", "data": "8 rows, sha256:0"}
    RunFolder(tmp_path).write_json(
        RUN_RECORD, {"format_version": 1, "identity": old, "precisions": {"dtype": "auto", "reward.dtype": "auto"}}
    )
    (tmp_path / "results.jsonl").write_text("{}")
    plain, forced = (load_config(SampleConfig, LEAST, {"resume_with_changes": on}) for on in (False, True))
    reread = old | {"data": "8 rows, sha256:1"}
    with pytest.raises(UserError, match="add `--resume_with_changes`"):
        resuming.check_same_run(tmp_path, plain, reread)
    for other in (reread | {"seed": 1}, old | {"data": "9 rows, sha256:1"}):
        with pytest.raises(UserError, match="differs from this one"):
            resuming.check_same_run(tmp_path, forced, other)
    resuming.start_or_resume(RunFolder(tmp_path), forced, reread)
    resuming.check_same_run(tmp_path, plain, reread)
