import errno
import hashlib
import os
import re
from threading import Event

import numpy as np
import pytest
from upath import UPath

from rloom import storage
from rloom.checkpoints.shards import Counts, Piece, Shard, read_header, start_writing, write_shard
from rloom.errors import RunError
from tests.rloom.checkpoints.saving import contents

VALUES = np.arange(25, dtype=np.float32)
SHARD = Shard(
    Counts(3, 0), {"a": (5, 5), "b": (5,)}, [Piece("weight", "a", 0, VALUES), Piece("weight", "b", 0, VALUES[:5])]
)


def test_files_are_bounded_checksummed_safetensors(run):
    storage.make_folder(run)
    entries = write_shard(SHARD, run, 7, file_bytes=40)
    assert [entry.name for entry in entries] == [f"shard-00007-0000{number}.safetensors" for number in range(3)]
    for entry in entries:
        content = (run / entry.name).read_bytes()
        assert (entry.size, entry.checksum) == (len(content), hashlib.sha256(content).hexdigest())
        assert len(content) - 8 - int.from_bytes(content[:8], "little") == 40
    assert {name: own.tolist() for name, own in contents(run).items()} == {
        "weight/a": [*range(25)],
        "weight/b": [*range(5)],
    }


def test_a_rank_with_no_values_still_writes_its_counts(store):
    [entry] = write_shard(Shard(Counts(3, 2), SHARD.shapes, []), store, 0)
    assert read_header(store / entry.name, entry.size).counts == Counts(3, 2)
    assert contents(store) == {}


def test_starting_returns_before_the_files_are_on_the_disk(tmp_path, monkeypatch):
    told, disk = [], Event()
    monkeypatch.setattr(os, "fsync", lambda _: disk.wait(10))
    writing = start_writing(SHARD, UPath(tmp_path), 0, told.append)
    assert writing.is_alive() and not told
    disk.set()
    writing.join()
    assert [len(entries) for entries in told] == [1]


def test_a_full_disk_is_a_clear_error_and_a_later_try_succeeds(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    told = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        start_writing(SHARD, UPath(tmp_path), 0, told.append).join()
    [error] = told
    assert isinstance(error, RunError)
    assert re.search(r"Cannot write .*shard-00000-00000.safetensors: No space left", str(error))
    assert len(write_shard(SHARD, UPath(tmp_path), 0)) == 1


def test_a_late_writer_does_not_bring_back_an_abandoned_folder(tmp_path):
    with pytest.raises(RunError, match="No such file"):
        write_shard(SHARD, UPath(tmp_path / "step-1"), 0)
    assert not any(tmp_path.iterdir())
