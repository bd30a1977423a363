import errno
import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from upath import UPath

from rloom import storage
from rloom.checkpoints.folder import CheckpointFolder, CorruptCheckpoint, faults_in, write_manifest
from rloom.errors import RunError, UserError


def unfinished(checkpoints, step):
    folder = checkpoints.begin(step)
    shards = [storage.write(folder / f"shard-{rank:05}-00000.safetensors", [b"values"]) for rank in range(3)]
    return [*shards, checkpoints.write_file(step, "rollouts.json", b"[1]")]


def saved(run, *steps):
    checkpoints = CheckpointFolder(run)
    for step in steps:
        checkpoints.commit(step, unfinished(checkpoints, step), {"position": step})
    return checkpoints


def steps_in(run):
    return [checkpoint.step for checkpoint in CheckpointFolder(run).complete()]


def folders_in(run):
    return storage.names_in(run / "checkpoints")


def raising(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_checkpoint_is_invisible_until_it_is_committed(run):
    assert steps_in(run) == []
    checkpoints = saved(run, 0, 9)
    files = unfinished(checkpoints, 10)
    assert steps_in(run) == [9, 0]
    committed = checkpoints.commit(10, files, {"best": {10: float("-inf"), 9: 0.1}, "name": "é"})
    assert steps_in(run) == [10, 9, 0]
    newest = pickle.loads(pickle.dumps(checkpoints.complete()[0]))  # as it travels to a worker
    assert newest == committed
    assert newest.state == {"best": {"10": float("-inf"), "9": 0.1}, "name": "é"}
    assert (newest.read("rollouts.json"), faults_in(newest)) == (b"[1]", [])


def test_each_damaged_file_is_named_by_one_rank(run):
    [checkpoint] = saved(run, 1).complete()
    gone, short, _, changed = (checkpoint.folder / entry.name for entry in checkpoint.files)
    gone.unlink()
    short.write_bytes(b"val")
    changed.write_bytes(b"[2]")
    expected = [f"{gone} is missing.", f"{short} has 3 bytes instead of 6.", f"{changed} does not match its checksum."]
    for size in (1, 3, 7):
        assert sorted(fault for rank in range(size) for fault in faults_in(checkpoint, rank, size)) == sorted(expected)
    with pytest.raises(CorruptCheckpoint, match="checksum"):
        checkpoint.read("rollouts.json")


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:50], lambda _: b"[]", lambda _: b"\xff", lambda text: text.replace(b'ion": 2', b'ion": 3')],
)
def test_a_damaged_manifest_is_named_passed_over_and_not_pruned(run, caplog, damage):
    checkpoints, manifest = saved(run, 1, 2), run / "checkpoints/step-2/manifest.json"
    manifest.write_bytes(damage(manifest.read_bytes()))
    checkpoints.prune(1)
    assert [checkpoint.step for checkpoint in checkpoints.complete()] == [1]
    assert caplog.text.count(str(manifest)) == 1
    assert folders_in(run) == ["step-1", "step-2"]


@pytest.mark.parametrize("name", ["../step-1/rloom-rollouts.json", "rloom-/../../x", "/x", "notes.txt"])
def test_a_manifest_may_list_only_files_of_its_own(run, caplog, name):
    checkpoints = saved(run, 1, 2)
    newest = checkpoints.complete()[0]
    write_manifest(replace(newest, files=(replace(newest.files[0], name=name),)))
    assert steps_in(run) == [1]
    assert "no file of a checkpoint" in caplog.text
    checkpoints.begin(3)
    with pytest.raises(ValueError, match="plain file name"):
        checkpoints.write_file(3, f"/{name}", b"")


def test_a_later_format_is_refused_and_left_alone(run):
    checkpoints, manifest = saved(run, 1, 2), run / "checkpoints/step-2/manifest.json"
    manifest.write_text(json.dumps({"format_version": 2}))
    for action in (checkpoints.complete, lambda: checkpoints.begin(2), lambda: checkpoints.prune(1)):
        with pytest.raises(UserError, match="format version 2"):
            action()
    assert folders_in(run) == ["step-1", "step-2"]


def test_an_outage_is_not_taken_for_damage(store, monkeypatch):
    [checkpoint] = saved(store, 1).complete()
    monkeypatch.setattr(storage, "read", raising(errno.EIO))
    for action in (lambda: steps_in(store), lambda: faults_in(checkpoint)):
        with pytest.raises(RunError, match="Cannot read"):
            action()


def test_beginning_a_step_again_clears_a_leftover_and_sets_damage_aside(run):
    unfinished(CheckpointFolder(run), 1)
    assert storage.names_in(CheckpointFolder(run).begin(1)) == []
    for _ in range(2):
        [checkpoint] = saved(run, 1).complete()
        with pytest.raises(RunError, match="not overwritten"):
            CheckpointFolder(run).begin(1)
        (checkpoint.folder / "rloom-rollouts.json").write_bytes(b"[2]")
    saved(run, 1).prune(1)
    assert folders_in(run) == ["step-1", "step-1.damaged-1", "step-1.damaged-2"]
    assert len(storage.names_in(run / "checkpoints/step-1.damaged-2")) == 5
    assert faults_in(CheckpointFolder(run).complete()[0]) == []


def test_pruning_keeps_the_newest_the_named_the_begun_and_what_is_not_ours(run):
    unfinished(CheckpointFolder(run), 7)
    checkpoints = saved(run, 1, 2, 3, 4, 5)
    for name in ("step-1/notes.txt", "step-01/rloom-x", "step-8"):
        storage.make_folder((run / "checkpoints" / name).parent)
        (run / "checkpoints" / name).write_text("mine")
    files = unfinished(checkpoints, 6)
    checkpoints.prune(None)
    assert steps_in(run) == [5, 4, 3, 2, 1]
    checkpoints.prune(2, also_keep={2})
    assert folders_in(run) == ["step-01", "step-1", "step-2", "step-4", "step-5", "step-6", "step-8"]
    assert storage.names_in(run / "checkpoints/step-1") == ["notes.txt"]
    checkpoints.commit(6, files, {})


def test_a_checkpoint_that_was_passed_over_does_not_push_out_a_new_one(run):
    saved(run, 8, 10)
    saved(run, 9).prune(1)
    assert steps_in(run) == [10, 9]


def test_pruning_does_not_follow_a_link_into_another_run(tmp_path):
    saved(other := UPath(tmp_path / "other"), 1)
    checkpoints = saved(UPath(tmp_path / "run"), 2)
    (tmp_path / "run/checkpoints/step-1").symlink_to(tmp_path / "other/checkpoints/step-1")
    checkpoints.prune(1)
    assert faults_in(CheckpointFolder(other).complete()[0]) == []


def test_an_interrupted_pruning_leaves_no_manifest_and_is_finished_later(run, monkeypatch):
    checkpoints, remove = saved(run, 1, 2), storage.remove
    with monkeypatch.context() as patch:
        patch.setattr(storage, "remove", lambda path: (remove(path), raising(errno.EIO)()))
        with pytest.raises(RunError, match="Cannot prune"):
            checkpoints.prune(1)
    assert steps_in(run) == [2]
    checkpoints.prune(1)
    assert folders_in(run) == ["step-2"]


def test_a_full_disk_at_the_manifest_leaves_earlier_checkpoints_whole(tmp_path, monkeypatch):
    checkpoints = saved(run := UPath(tmp_path), 1)
    files = unfinished(checkpoints, 2)
    monkeypatch.setattr(os, "fsync", raising(errno.ENOSPC))
    with pytest.raises(RunError, match=r"No space left on device\. Free some space"):
        checkpoints.commit(2, files, {})
    for step in (1, 2):
        checkpoints.abandon(step)
    assert folders_in(run) == ["step-1"]
    assert faults_in(checkpoints.complete()[0]) == []


def test_files_that_the_coordinator_cannot_see_are_not_committed(run):
    checkpoints = CheckpointFolder(run)
    files = unfinished(checkpoints, 1)
    (run / "checkpoints/step-1" / files[1].name).unlink()
    with pytest.raises(RunError, match="Every node must see the same `output_dir`"):
        checkpoints.commit(1, files, {})
    assert steps_in(run) == []


def test_a_store_that_caches_listings_and_cannot_rename_works(store, monkeypatch):
    kind, cache = type(store.fs), {}
    list_folder = kind.ls

    def cached(self, path, **options):
        if path not in cache:
            cache[path] = list_folder(self, path, **options)
        return cache[path]

    monkeypatch.setattr(kind, "ls", cached)
    monkeypatch.setattr(kind, "invalidate_cache", lambda *_: cache.clear())
    monkeypatch.setattr(kind, "mv", raising(errno.ENOTSUP))
    checkpoints = saved(store, 1, 2, 3)
    checkpoints.set_aside(3)
    checkpoints.prune(1)
    assert folders_in(store) == ["step-2", "step-3.damaged-1"]


def test_the_coordinator_needs_no_torch():
    code = "import sys, rloom.checkpoints.folder; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3], check=True)
