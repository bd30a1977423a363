import os

import pytest

from rloom.errors import UserError
from rloom.runs.writer import Batch, ResumableWriter

FILES = ["a.jsonl", "b.jsonl"]
BATCHES = [
    Batch([n, n + 1], {"a.jsonl": [{"n": n}, {"text": "é\u2028\n"}], "b.jsonl": [{"n": n}] * (n // 2)})
    for n in (0, 2, 4)
]


def finish(folder):
    ledger = ResumableWriter(folder / "ledger", folder, FILES)
    for batch in BATCHES[ledger.done // 2 :]:
        ledger.add(batch)
    assert list(ledger.notes()) == list(range(6))
    return {name: (folder / name).read_bytes() for name in ["ledger", *FILES]}


@pytest.mark.parametrize("name", ["ledger", *FILES])
def test_a_file_that_ends_at_any_byte_is_completed(tmp_path, monkeypatch, name):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # for speed
    whole = finish(tmp_path)
    for size in range(len(whole[name])):
        os.truncate(tmp_path / name, size)
        assert finish(tmp_path) == whole


def test_what_is_cut_off_is_kept(tmp_path):
    finish(tmp_path)
    (tmp_path / "a.jsonl").write_text("mine")
    finish(tmp_path)
    assert (tmp_path / "a.jsonl.cut-1").read_text() == "mine"


def test_rows_that_the_user_edited_are_not_overwritten(tmp_path):
    edited = finish(tmp_path)["a.jsonl"].replace(b'"n": 2', b'"n": 7')
    (tmp_path / "a.jsonl").write_bytes(edited)
    with pytest.raises(UserError, match=r"a\.jsonl was changed"):
        finish(tmp_path)
    assert (tmp_path / "a.jsonl").read_bytes() == edited
