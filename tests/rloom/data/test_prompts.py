import csv
import gzip
import json
import tracemalloc

import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.data.files import table_rows
from rloom.data.prompts import PromptTokenizer, load_prompts
from rloom.data.reader import Reader
from rloom.data.splits import prompts_for_step
from rloom.data.tokenization import PromptEncoder
from rloom.errors import UserError
from tests import tiny

LEAST = {"model_name_or_path": "m", "reward_funcs": "a:b"}
ENCODER = PromptEncoder(tiny.word_tokenizer())
ROWS = [
    {"prompt": "2020-01-01", "answer": "007"},
    {"prompt": "NA", "answer": "1,5"},
    {"prompt": 'é "x"\ny', "answer": ""},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n2020-01-01,007\nNA,"1,5"\n"é ""x""\ny",\n'


def load(name=None, limit=None, rows=None, **settings):
    return load_prompts(
        load_config(RlooConfig, LEAST, {"dataset_name": name}, settings), PromptTokenizer(ENCODER, limit), rows
    )


def as_rows(prompts):
    return [{"prompt": prompt.content} | prompt.columns for prompt in prompts.prompts]


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "a.jsonl": JSONL.encode(),
        "lines.json": JSONL.encode(),
        "list.json": json.dumps(ROWS, indent=1).encode(),
        "windows.jsonl": ("\n" + JSONL.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
        "wide.jsonl": JSONL.encode("utf-16"),
        "a.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
        "a.csv": CSV.encode(),
        "titled.csv": ("My prompts\n\n" + CSV.replace("prompt,", " Prompt ,") + ",\n").encode("utf-8-sig"),
        "semicolons.csv": 'prompt;answer\n2020-01-01;007\nNA;1,5\n"é ""x""\ny";\n'.encode(),
        "typed.csv": 'prompt, answer\n2020-01-01, 007\nNA, "1,5"\n"é ""x""\ny", \n'.encode(),
        "a.tsv": 'prompt\tanswer\n2020-01-01\t007\nNA\t1,5\n"é ""x""\ny"\t\n'.encode("utf-16"),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_files_give_the_same_rows_however_they_were_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert as_rows(load(tmp_path / name)[0]) == ROWS


@given(
    st.lists(
        st.text(st.characters(codec="utf-8")).filter(
            lambda text: text.strip() not in ("", "prompt") and "\r\n" not in text
        ),
        min_size=1,
    )
)
def test_any_text_survives_a_csv_file(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["prompt"], *([text] for text in texts)])
    assert [row.values["prompt"] for row in table_rows(path, Reader.of_prompts({}))] == texts


def test_parquet_saved_data_sets_and_hub_style_folders_are_read(tmp_path):
    dataset = Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "one")
    DatasetDict(train=dataset, validation=dataset.select([1])).save_to_disk(tmp_path / "two")
    dataset.to_parquet(tmp_path / "hub/easy/train-00000-of-00001.parquet")
    (tmp_path / "hub/README.md").write_text("---\nconfigs:\n- config_name: easy\n  data_dir: easy\n---\n")
    for name in ("a.parquet", "one", "two"):
        assert as_rows(load(tmp_path / name)[0]) == ROWS
    assert as_rows(load(tmp_path / "hub", dataset_config="easy")[0]) == ROWS
    assert as_rows(load(tmp_path / "two", dataset_test_split="validation")[1]) == [ROWS[1]]


def test_a_folder_of_split_files_is_evaluated_only_on_request(tmp_path):
    tiny.write_jsonl(tmp_path / "train.jsonl", ROWS[:2])
    tiny.write_jsonl(tmp_path / "test.jsonl", ROWS[2:])
    assert as_rows(load(tmp_path)[1]) == []
    assert [as_rows(part) for part in load(tmp_path, eval_steps=5)] == [ROWS[:2], ROWS[2:]]


def test_the_final_assistant_turn_of_messages_is_dropped_and_stays_a_column():
    turns = [{"role": role, "content": role} for role in ("user", "assistant", "user", "assistant")]
    train, _ = load(rows=[{"messages": turns}, {"messages": turns[:1]}, {"prompt": turns[:3]}])
    assert [prompt.content for prompt in train.prompts] == [turns[:3], turns[:1], turns[:3]]
    assert train.prompts[0].columns == {"messages": turns}


def test_columns_maps_other_names():
    train, _ = load(rows=[{"question": "we", "gold": 4}], columns={"prompt": "question", "answer": "gold"})
    assert as_rows(train) == [{"prompt": "we", "question": "we", "gold": 4, "answer": 4}]


def test_every_row_is_used_or_counted():
    train, held_out = load(
        rows=[{"prompt": p} for p in ["we", "a", "it", "", None, [], "a a a"]], limit=3, eval_dataset_size=1
    )
    skipped = {"empty_prompt": 3, "prompt_too_long": 1, "held_out": 1}
    assert train.row_summary() == {"rows_read": 7, "rows_used": 2, "rows_skipped": skipped}
    assert len(held_out.prompts) == 1


def test_a_repeated_prompt_is_never_on_both_sides():
    train, held_out = load(rows=[{"prompt": f"we {n % 10}"} for n in range(40)], eval_dataset_size=0.2)
    assert (len(train.prompts), len(held_out.prompts)) == (32, 8)
    assert not {prompt.content for prompt in train.prompts} & {prompt.content for prompt in held_out.prompts}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": ', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"riddle": "a"}', r"line 1: the columns \['riddle'\] fit no layout. Prompts go in `prompt`"),
        ("a.jsonl", b'{"prompt": 5}', "must be text or a list of messages"),
        ("a.jsonl", b'{"prompt": [{"from": "human"}]}', "needs `role` and `content`"),
        ("a.jsonl", b'{"prompt": "\\ud83d"}', "half a surrogate pair"),
        ("a.jsonl", b'"text"', "must be an object"),
        ("a.jsonl", b"", "holds no prompts.* the right file"),
        ("a.csv", b"prompt\nHello, world", "line 2: 2 cells under 1 columns"),
        ("a.csv", b'prompt\n"open\nnext', "line 2: not valid CSV"),
        ("a.csv", b"prompt,answer\nwe,1\n```", "line 3: the row ends before the column `answer`"),
        ("a.csv", b"text\nwe", "no header that rloom knows.*`prompt`"),
        ("a.csv", "prompt\ncafé au lait".encode("cp1252"), "Save it as UTF-8"),
        ("a.parquet", b"text", "Cannot read .* as Parquet"),
        ("a.txt", b"text", "Cannot tell the format"),
    ],
)
def test_a_bad_file_is_an_error_that_names_place_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(tmp_path / name)


def test_each_epoch_takes_every_prompt_once_in_a_new_order():
    config = load_config(RlooConfig, LEAST, {"prompts_per_step": 4})
    taken = [prompt for step in range(1, 6) for prompt in prompts_for_step(range(10), step, config)]
    assert sorted(taken[:10]) == sorted(taken[10:]) == list(range(10))
    assert taken[:10] != taken[10:]
    assert prompts_for_step(range(10), 3, load_config(RlooConfig, config, {"shuffle_dataset": False})) == [8, 9, 0, 1]


def test_the_prompts_to_train_on_stay_out_of_memory():
    rows = ({"prompt": f"the film {'was ' * (n % 50)}", "answer": f"{n:5000}"} for n in range(2000))
    load(rows=ROWS)  # whatever is imported late
    tracemalloc.start()
    train, held_out = load(rows=rows, eval_dataset_size=2)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 0.1 * 2000 * 5000
    assert all(train.of_row(prompt.row) is None for prompt in held_out.prompts)
    assert all(int(train.of_row(prompt.row).columns["answer"]) == prompt.row for prompt in train.prompts[::97])


def test_a_row_from_python_may_hold_a_function():
    train, _ = load(rows=[{"prompt": "we", "check": None}, {"prompt": "it", "check": lambda text: text == "was"}])
    assert train.prompts[1].columns["check"]("was")
