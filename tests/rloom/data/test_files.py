import csv
import gzip
import io
import json

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from rloom.data import files
from rloom.data.reader import Reader
from rloom.data.rows import DEEPEST_ROW, LARGEST_ROW, RowCounts
from rloom.data.sources import open_source
from rloom.errors import UserError

GOOD = '{"chosen": "a", "rejected": "b"}'
TEXTS = st.text(st.characters(codec="utf-8"), max_size=12).map(lambda text: text.replace("\r", "\n")) | st.sampled_from(
    ["NA", "007", "1,5", "null", "[1]", ""]
)
SCORES = st.integers(-9999, 9999).map(lambda number: number / 100)
ROW = st.tuples(TEXTS, TEXTS, SCORES).map(lambda cells: dict(zip(("prompt", "response", "score"), cells, strict=True)))
ROWS = st.lists(ROW, min_size=1, max_size=6)


def read(path, skips=False):
    row_counts = RowCounts(skips)
    return list(Reader.of_responses({}).read(open_source(str(path), None).splits["train"], row_counts)), row_counts


def table(rows, delimiter, title="", header=str, number=str):
    text = io.StringIO(newline="")
    lines = [[row["prompt"], row["response"], number(row["score"])] for row in rows]
    csv.writer(text, delimiter=delimiter).writerows([list(map(header, rows[0])), *lines])
    return title + text.getvalue()


def lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def as_parquet(rows):
    file = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


SAVED = {
    "a.jsonl": lambda rows: lines(rows).encode(),
    "lines.json": lambda rows: lines(rows, "\r\n\r\n").encode("utf-8-sig"),
    "wide.jsonl": lambda rows: lines(rows).encode("utf-16"),
    "list.json": lambda rows: json.dumps(rows).encode(),
    "indented.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False).encode(),
    "a.csv": lambda rows: table(rows, ",").encode(),
    "a.tsv": lambda rows: table(rows, "\t").encode("utf-16"),
    "german.csv": lambda rows: table(
        rows, ";", "Scores, May\r\n\r\n", lambda name: f"{name.title()} ", lambda score: str(score).replace(".", ",")
    ).encode("utf-8-sig"),
    "a.parquet": as_parquet,
}


@pytest.mark.parametrize("name", SAVED)
@given(rows=ROWS, zipped=st.booleans())
def test_any_rows_come_back_the_same_however_they_were_saved(tmp_path_factory, name, rows, zipped):
    path, content = tmp_path_factory.getbasetemp() / (name + ".gz" * zipped), SAVED[name](rows)
    path.write_bytes(gzip.compress(content) if zipped else content)
    examples, row_counts = read(path)
    found = [(e.prompt, *scored) for e in examples for scored in zip(e.responses, e.scores, strict=True)]
    assert sorted(found) == sorted(tuple(row.values()) for row in rows)
    assert row_counts.read == len(rows)


@given(st.lists(st.sampled_from([GOOD, GOOD[:-3], '{"chosen": "a"}', "7", "", "}"]), max_size=8))
def test_with_any_bad_lines_read_is_used_plus_skipped(tmp_path_factory, rest):
    path = tmp_path_factory.getbasetemp() / "mixed.jsonl"
    path.write_text("\n".join([*rest, GOOD]))
    examples, row_counts = read(path, skips=True)
    numbers = [number for number, line in enumerate([*rest, GOOD], 1) if line == GOOD]
    assert [example.origin for example in examples] == [f"{path}, line {number}" for number in numbers]
    assert row_counts.read == len(examples) + row_counts.skipped["bad_row"] == sum(map(bool, rest)) + 1


@pytest.mark.parametrize("chunk", [3, 2**16])
def test_a_json_list_is_read_piecemeal_and_names_lines(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(files, "_CHUNK", chunk)
    (tmp_path / "a.json").write_text(f"[\n{GOOD},\n\n{GOOD}, 1234567,\n{GOOD}\n]\n")
    examples, row_counts = read(tmp_path / "a.json", skips=True)
    assert ([example.origin[-1] for example in examples], row_counts.read) == (["2", "4", "5"], 4)
    for broken in (f"[\n{GOOD},\n{GOOD[:-1]}]", f"[\n{GOOD}\n{GOOD}]", f"[\n{GOOD},\n"):
        (tmp_path / "a.json").write_text(broken)
        with pytest.raises(UserError, match="line 3: not valid JSON"):
            read(tmp_path / "a.json", skips=True)


def test_several_files_by_pattern_or_as_a_folders_shards(tmp_path):
    (tmp_path / "train-01.jsonl").write_text(GOOD)
    (tmp_path / "train-02.csv").write_text("text,scores\n\"['c', 'd']\",\"[1, 0]\"")
    for name in (tmp_path, tmp_path / "train-*"):
        assert [list(example.responses) for example in read(name)[0]] == [["a", "b"], ["c", "d"]]


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (";", ["1,234", "2"], [1.234, 2]),
        (",", ["1.234", "-1e-3"], [1.234, -0.001]),
        (",", ["1,234", "0,5"], [1.234, 0.5]),
        (";", ["1.234", "0.5"], [1.234, 0.5]),
        (";", ["1.234,5", "\u22121 000"], [1234.5, -1000]),
        (",", ["1,234", "2"], None),
        (",", ["1,234", "0.5"], None),
        (";", ["1.234", "0,5"], None),
    ],
)
def test_a_number_that_could_be_read_two_ways_follows_its_file_or_is_refused(tmp_path, delimiter, cells, expected):
    rows = [{"prompt": "Q", "response": "a", "score": cell} for cell in cells]
    (tmp_path / "a.csv").write_text(table(rows, delimiter), encoding="utf-8")
    if expected:
        assert read(tmp_path / "a.csv")[0][0].scores == expected
    else:
        with pytest.raises(UserError, match=r"line 2: `score` holds '1.234', which could be 1234 or a fraction"):
            read(tmp_path / "a.csv")


def test_an_unclosed_quote_is_never_skipped_since_it_swallows_rows(tmp_path):
    (tmp_path / "a.csv").write_text('chosen,rejected\na,b\n"c,d\ne,f\n')
    with pytest.raises(UserError, match="line 3: not valid CSV"):
        read(tmp_path / "a.csv", skips=True)


def test_quotes_that_join_the_rows_of_an_unquoted_tsv_are_refused(tmp_path):
    (tmp_path / "a.tsv").write_text('chosen\trejected\na\t"He said\nb\tit is 5"\n')
    with pytest.raises(UserError, match="line 2: a quote joins 2 lines"):
        read(tmp_path / "a.tsv", skips=True)


def test_crlf_within_a_cell_is_a_line_end_too(tmp_path):
    (tmp_path / "a.csv").write_bytes(b'chosen,rejected\r\n"a\r\nb",c\r\n')
    assert read(tmp_path / "a.csv")[0][0].responses == ["a\nb", "c"]


@pytest.mark.parametrize(
    ("cell", "roles"),
    [
        ('[{"role": "assistant", "content": "a"}]', ["assistant"]),
        ("{'from': 'gpt', 'value': 'a'}", ["assistant"]),
        ("[{'content': 'a', 'role': 'assistant'}\n {'content': 'b', 'role': 'tool'}]", ["assistant", "tool"]),
        ('{"name": "Ada", "role": 3}', None),
        ("[{'role': 'assistant', 'content': 'cut of", UserError),
    ],
)
def test_a_cell_is_a_conversation_only_if_it_spells_one(tmp_path, cell, roles):
    (tmp_path / "a.csv").write_text(table([{"prompt": "Q", "response": cell, "score": 1}], ","))
    if roles is UserError:
        with pytest.raises(UserError, match="must be a list of messages"):
            read(tmp_path / "a.csv")
        return
    [response] = read(tmp_path / "a.csv")[0][0].responses
    assert response == cell if roles is None else [turn["role"] for turn in response] == roles


def nested(levels):
    return GOOD[:-1] + f', "x": {"[" * (levels - 1)}{"]" * (levels - 1)}}}'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", lambda: nested(DEEPEST_ROW + 1), "line 1: the row nests deeper than the limit of 64"),
        ("a.jsonl", lambda: nested(10**6), "line 1: the row nests deeper"),
        ("a.json", lambda: "[" * 10**6, "line 1: the row nests deeper"),
        ("a.jsonl", lambda: GOOD.replace("a", "a" * LARGEST_ROW), "line 1: the row is over the limit of 16,777,216"),
        ("a.json", lambda: f"[{GOOD.replace('a', 'aaa' * LARGEST_ROW)}]", "line 1: the row is over the limit"),
        ("a.csv", lambda: "chosen,rejected\nb," + "a" * LARGEST_ROW, "line 2: the row is over the limit"),
    ],
)
def test_rows_beyond_the_limits_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content())
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_a_row_at_the_limit_is_read_and_one_beyond_can_be_skipped(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join([GOOD.replace("a", "aa" * LARGEST_ROW), nested(DEEPEST_ROW)]))
    examples, row_counts = read(tmp_path / "a.jsonl", skips=True)
    assert ([example.origin[-6:] for example in examples], row_counts.read) == (["line 2"], 2)


@pytest.mark.parametrize(
    ("row", "response", "warns"),
    [('we, "  a,  b", 1', "  a,  b", False), ('we,   " a\nb", 1', " a\nb", False), ("we,  good, 1", "good", True)],
)
def test_a_table_with_spaces_after_its_commas_warns_if_a_cell_loses_its_own(tmp_path, caplog, row, response, warns):
    (tmp_path / "a.csv").write_text(f"prompt, response, score\nwe, bad, 0\n{row}\n")
    [example], _ = read(tmp_path / "a.csv")
    assert example.responses == ["bad", response]
    assert ("line 3: a cell starts with several spaces" in caplog.text) == warns
