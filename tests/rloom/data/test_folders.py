"""Every file of a folder is read or named, and its values stay as they were written."""

import json

import pandas
import pytest
from datasets import Dataset

from rloom.errors import UserError
from tests.rloom.data.test_prompts import as_rows, load


def lay_out(folder, *names):
    """Each file holds one prompt, which is its name."""
    for name in names:
        (path := folder / name).parent.mkdir(exist_ok=True)
        if name.endswith(".parquet"):
            Dataset.from_list([{"prompt": name}]).to_parquet(path)
        else:
            path.write_text(f"prompt\n{name}\n" if name.endswith(".csv") else json.dumps({"prompt": name}))


@pytest.mark.parametrize(
    ("read", "named", "other_splits"),
    [
        (["train.jsonl", "train3.csv", "train_part_2.jsonl"], ["train copy.jsonl", "train.csv", "x.xlsx"], ["dev.csv"]),
        (["jan.jsonl", "mar.csv", "old/feb.parquet"], ["notes.txt"], []),
        (["data/train-00000-of-00001.jsonl"], ["extra.jsonl"], ["data/test-00000-of-00001.jsonl"]),
        (["my_train.parquet"], ["spare.parquet", "spare.txt"], ["my_test.parquet"]),
    ],
    ids=["splits by name", "no splits", "as on the Hub", "parquet"],
)
def test_each_file_is_read_or_named(tmp_path, caplog, read, named, other_splits):
    lay_out(tmp_path, *read, *named, *other_splits, ".hidden.jsonl", "LICENSE")
    train, _ = load(tmp_path)
    assert [prompt.content for prompt in train.prompts] == read
    assert sorted(train.row_summary()["files_not_read"]) == sorted(str(tmp_path / n) for n in named + other_splits)
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [name for name in read + named + other_splits if str(tmp_path / name) in warning] == named


def test_a_held_out_file_is_not_passed_over_and_a_numbered_file_is_still_a_split(tmp_path):
    lay_out(tmp_path, "train.jsonl", "hard.jsonl", "test2.jsonl")
    assert load(tmp_path, eval_dataset_name=tmp_path / "hard.jsonl")[0].row_counts.files_not_read == [
        str(tmp_path / "test2.jsonl")
    ]
    assert as_rows(load(tmp_path, dataset_test_split="test2")[1]) == [{"prompt": "test2.jsonl"}]


def test_a_pattern_names_what_it_matches_and_cannot_read(tmp_path):
    lay_out(tmp_path, "a.jsonl", "b.jsonl.zst")
    assert load(tmp_path / "*")[0].row_counts.files_not_read == [str(tmp_path / "b.jsonl.zst")]


def test_a_file_of_another_format_that_holds_no_rows_is_named_but_a_shard_is_an_error(tmp_path, caplog):
    lay_out(tmp_path, "a.parquet")
    (tmp_path / "stats.json").write_text('{"rows": 1}')
    assert load(tmp_path)[0].row_counts.files_not_read == [str(tmp_path / "stats.json")]
    assert "stats.json is not read" in caplog.text
    lay_out(tmp_path, "b.json", "c.json")
    with pytest.raises(UserError, match=r"stats\.json, line 1: the columns \['rows'\] fit no layout"):
        load(tmp_path)


@pytest.mark.parametrize("readme", [None, "Notes", "---\nconfigs:\n- config_name: all\n  data_files: 'p*'\n---\n"])
@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_values_stay_as_they_were_written(tmp_path, readme, ending):
    rows = [{"prompt": "null", "answer": "0040"}, {"prompt": "1999-12-31", "answer": "2.50"}]
    for number, row in enumerate(rows):
        text = json.dumps(row) if ending == "jsonl" else f"prompt,answer\n{row['prompt']},{row['answer']}"
        (tmp_path / f"piece{number}.{ending}").write_text(text)
    if readme:
        (tmp_path / "README.md").write_text(readme)
    assert as_rows(load(tmp_path)[0]) == rows


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("indent", [None, 2])
def test_json_in_each_of_pandas_orientations_gives_the_rows(tmp_path, orient, indent):
    rows = [{"prompt": f"we {number}", "answer": f"0{number}"} for number in range(12)]
    options = {"index": False} if orient == "table" else {}
    pandas.DataFrame(rows).to_json(tmp_path / "a.json", orient=orient, indent=indent, **options)
    assert as_rows(load(tmp_path / "a.json")[0]) == rows


@pytest.mark.parametrize(
    ("content", "prompts", "warning"),
    [
        ("Prompt,\nn,prompt\n1,we\n", ["we"], None),
        ("Prompt\n\nn;prompt\n1;we\n", ["we"], None),
        ("prompt\nquestion; why\nwe\n", ["question; why", "we"], None),
        ('prompt\n"we\n\nit"\n', ["we\n\nit"], None),
        ('prompt\n"we\nit\na 6"\n', ["we\nit\na 6"], "line 2: quotes join lines"),
        ('n,prompt\n1,"we\n2,a 6"\n', ["we\n2,a 6"], "line 2: quotes join lines"),
        ("prompt,n,answer\nwe,,1\nTotal,,1\n", ["we", "Total"], "line 3: this row looks like a spreadsheet's total"),
        ("prompt,\nwe,liked\n", ["we"], "a column has no name"),
        ("1,we\n2,prompt\n3,it\n", ["it"], "lines above the header are not read"),
    ],
)
def test_a_table_that_may_have_been_misread_is_warned_of(tmp_path, caplog, content, prompts, warning):
    (tmp_path / "a.csv").write_text(content)
    assert [prompt.content for prompt in load(tmp_path / "a.csv")[0].prompts] == prompts
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [warning in message for message in warnings] == [True] * bool(warning)


def test_a_split_is_known_in_any_case_and_data_about_licences_is_data(tmp_path, caplog):
    lay_out(tmp_path, "a/Train.csv", "a/Test.csv", "b/licence_qa.jsonl", "b/LICENSE.txt", "b/_SUCCESS")
    assert as_rows(load(tmp_path / "a")[0]) == [{"prompt": "a/Train.csv"}]
    assert as_rows(load(tmp_path / "b")[0]) == [{"prompt": "b/licence_qa.jsonl"}]
    assert "not read" not in caplog.text
