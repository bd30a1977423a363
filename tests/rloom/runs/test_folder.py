"""The folder of a training run, on a disk and in a real object store."""

import errno
import fcntl
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from rloom import storage
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.errors import UserError
from rloom.runs import lease, logs
from rloom.runs.folder import TRAINING_RECORD, choose_folder, claim_folder
from rloom.runs.lease import Lease, LeaseLost
from rloom.runs.reports import Report
from rloom.storage import StoreError, can_write_beside, location, staged
from tests.clusters import free_port
from tests.object_store import client_environment, forget_clients, use_environment

on_store = pytest.mark.ray
MODEL = {"config.json": "{}", "model.safetensors": "weights", "more/template": "text"}


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(lease, "BEAT", 0.05)
    monkeypatch.setattr(lease, "WATCH", 0.4)


@pytest.fixture
def url(request):
    return request.getfixturevalue("store").url


@pytest.fixture(params=["disk", pytest.param("store", marks=on_store)])
def place(request, tmp_path):
    return str(tmp_path / "run") if request.param == "disk" else request.getfixturevalue("url")


@pytest.fixture
def leased(place, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    return place


@contextmanager
def claimed(place):
    path = choose_folder(place, "rloo", TRAINING_RECORD, remote=True)
    settings = {"model_name_or_path": "m", "reward_funcs": "a:b", "output_dir": str(path)}
    with claim_folder(load_config(RlooConfig, settings)) as folder:
        if folder.read_json(TRAINING_RECORD) is None:
            folder.write_json(TRAINING_RECORD, {"run": 1})
        yield folder


def take(folder, *steps):
    for step in steps:
        folder.on_step(Report(step, {"loss": 0.5}))


def steps(place, name="metrics.jsonl"):
    return [json.loads(line)["step"] for line in (location(place) / name).read_text().splitlines()]


def files(path):
    return {key.removeprefix(f"{path.path}/"): path.fs.cat_file(key).decode() for key in path.fs.find(path.path)}


def write_final(folder, model):
    with folder.writing_final() as destination, staged(pickle.loads(pickle.dumps(destination))) as local:
        for name, text in model.items():
            (local / name).parent.mkdir(exist_ok=True)
            (local / name).write_text(text)


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def failing(refuses):
    """Yields the calls to the store that were made."""
    from s3fs import S3FileSystem

    calls, real = [], S3FileSystem._call_s3

    async def call(self, method, *arguments, **options):
        calls.append((method, options))
        if error := refuses(method, options):
            raise error
        return await real(self, method, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(S3FileSystem, "_call_s3", call)
        yield calls


def test_a_resumed_run_has_each_step_once_and_keeps_what_was_cut(place):
    with claimed(place) as folder:
        take(folder, 1)
        folder.mark()
        take(folder, 2)
        mark = json.loads(json.dumps(folder.mark()))
        take(folder, 3)
        folder.append("eval_scores.jsonl", [{"step": 3}])
        folder.append("recoveries.jsonl", [{"step": 3}])
    for name in ("metrics.jsonl", "recoveries.jsonl"):
        (folder.path / name).write_bytes((folder.path / name).read_bytes() + b'{"ste')
    for _ in range(2):
        with claimed(place) as folder:
            folder.rewind(mark)
            take(folder, 3, 4)
            folder.append("recoveries.jsonl", [{"step": 2}])
    assert steps(place) == [1, 2, 3, 4]
    assert steps(place, "recoveries.jsonl") == [3, 2, 2]
    assert not (folder.path / "eval_scores.jsonl").exists()
    assert steps(place, "progress/eval_scores.jsonl.cut-1") == [3]
    assert (folder.path / "progress/metrics.jsonl.cut-1").read_text() == '{"step": 3, "loss": 0.5}\n{"ste'
    assert steps(place, "progress/metrics.jsonl.cut-2") == [3, 4]


def test_a_step_that_is_redone_replaces_one_of_the_same_length(place):
    with claimed(place) as folder:
        take(folder, 1)
        mark = folder.mark()
        take(folder, 7)
        folder.sync()
        assert steps(place) == [1, 7]
        folder.rewind(mark)
        take(folder, 2)
    assert steps(place) == [1, 2]


@pytest.mark.parametrize(
    ("edit", "left"),
    [
        (lambda text: text.replace("0.5", "0.55555"), [1, 2, 3]),
        (lambda text: text.partition("\n")[2], [2, 3]),
        (lambda text: text[:30], [1, 3]),
        (None, [3]),
    ],
    ids=["longer", "a line less", "cut short", "removed"],
)
def test_a_log_that_was_changed_gives_a_warning_and_no_step_twice(tmp_path, caplog, edit, left):
    file = tmp_path / "metrics.jsonl"
    with claimed(str(tmp_path)) as folder:
        take(folder, 1, 2)
        mark = folder.mark()
        take(folder, 3)
        file.write_text(edit(file.read_text())) if edit else file.unlink()
        folder.rewind(mark)
        take(folder, 3)
        folder.rewind(folder.mark())
    assert steps(str(tmp_path)) == left
    assert [record.levelname for record in caplog.records].count("WARNING") == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_named(tmp_path):
    with claimed(str(tmp_path)) as folder, pytest.raises(UserError, match=r"metrics\.jsonl: No space left"):
        (tmp_path / "metrics.jsonl").symlink_to("/dev/full")
        take(folder, 1)


@on_store
def test_the_store_keeps_a_log_whose_local_copy_has_vanished(url, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with claimed(url) as folder:
        take(folder, 1)
        folder.sync()
        next(tmp_path.glob("*/metrics.jsonl")).unlink()
    assert steps(url) == [1]


def test_only_a_training_runs_own_folder_is_admitted_and_it_is_left_as_it_was(place):
    with claimed(place) as folder:
        folder.write_config("beta: 1")
        folder.append("eval_completions.jsonl", [{"step": 0}])
        take(folder, 1)
    before = files(folder.path)
    with claimed(place) as folder:
        assert (folder.read_json(TRAINING_RECORD), folder.read_json("summary.json")) == ({"run": 1}, None)
        with pytest.raises(UserError, match=r"config\.yaml is damaged"):
            folder.read_json("config.yaml")
    assert files(folder.path) == before
    (folder.path / TRAINING_RECORD).unlink()
    with pytest.raises(UserError, match=r"already holds metrics\.jsonl"), claimed(place):
        pass


def test_final_holds_nothing_of_a_crashed_attempt_and_overwrites_nothing(place):
    with claimed(place) as folder:
        with pytest.raises(KeyError), folder.writing_final() as destination:
            (destination / "stale").write_text("")
            raise KeyError
        assert not (folder.path / "final").exists()
        for number in "12":
            write_final(folder, MODEL | {"README.md": number})
            folder.write_json("summary.json", {"number": number})
            folder.retire_final(4)
        folder.retire_final(4)
        write_final(folder, {"config.json": "old"})
        write_final(folder, MODEL)
        assert folder.read_json("summary-step-4.json") == {"number": "1"}
    assert files(folder.path / "final") == MODEL
    assert files(folder.path / "final-step-4") == MODEL | {"README.md": "1"}
    assert files(folder.path / "final-step-4-2") == MODEL | {"README.md": "2"}
    assert files(folder.path / "final-earlier") == {"config.json": "old"}
    assert not any((folder.path / name).exists() for name in ("summary.json", "final.partial", "final-step-4-3"))


@on_store
@pytest.mark.parametrize("method", ["copy_object", "delete_object"])
def test_a_move_that_was_cut_short_is_finished_by_the_next_job(url, monkeypatch, method):
    def refuses(called, options):
        return called == method and options["Key"].endswith("safetensors") and OSError("down")

    monkeypatch.setattr(storage, "RETRY_SECONDS", 0)
    for action, name in [(lambda f: write_final(f, MODEL), "final"), (lambda f: f.retire_final(2), "final-step-2")]:
        with claimed(url) as folder, failing(refuses), pytest.raises(StoreError):
            action(folder)
        assert files(folder.path / name) == MODEL or "config.json" not in files(folder.path / name)
        with claimed(url):
            assert files(folder.path / name) == MODEL
    assert not any((folder.path / name).exists() for name in ("final", "final.partial"))


def test_a_worker_can_write_only_beside_a_file_that_it_sees(place):
    with claimed(place) as folder:
        assert can_write_beside(pickle.loads(pickle.dumps(folder.path / TRAINING_RECORD)))
        assert not can_write_beside(folder.path / "workers.json")
        assert list(files(folder.path / "progress")) == ["training.json"]


def test_a_live_jobs_lease_refuses_another_and_a_released_one_needs_no_wait(leased, monkeypatch):
    monkeypatch.setattr(lease, "WATCH", 600)
    with claimed(leased), pytest.raises(UserError, match="Another run is writing"), claimed(leased):
        pass
    with claimed(leased) as folder:
        folder.check_owned()


def test_a_job_whose_lease_was_taken_writes_no_more(leased, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(Lease, "_beat", lambda self: None)
    with claimed(leased) as stalled:
        take(stalled, 9)
        with claimed(leased) as newcomer:
            newcomer.rewind({})
            take(newcomer, 1)
        for write in (stalled.check_owned, lambda: take(stalled, 9), lambda: stalled.retire_final(1)):
            with pytest.raises(LeaseLost):
                write()
    assert steps(leased) == [1]


@on_store
@pytest.mark.parametrize("abandoned", [False, True])
def test_of_jobs_that_start_at_once_one_gets_the_lease(url, monkeypatch, abandoned):
    monkeypatch.setattr(lease, "WATCH", 2)
    file = location(url) / ".lease"
    if abandoned:
        file.write_text("someone 7")
    rivals = [Lease(file) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        [winner] = [rival for rival, won in zip(rivals, pool.map(Lease.acquire, rivals), strict=True) if won]
    winner.confirm()
    winner.release()


@on_store
def test_a_store_without_conditional_writes_still_has_a_lease(url, monkeypatch):
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    monkeypatch.setattr(lease, "WATCH", 600)
    error = translate_boto_error(ClientError({"Error": {"Code": "NotImplemented"}}, "PutObject"))
    with (
        failing(lambda _, options: {"IfMatch", "IfNoneMatch"} & options.keys() and error),
        claimed(url),
        pytest.raises(UserError, match="Another run is writing"),
        claimed(url),
    ):
        pass


@on_store
def test_a_killed_job_leaves_what_it_synced_and_does_not_block(url, tmp_path):
    script = f"""
import os
from rloom import storage
from rloom.runs import folder
with folder.lock_folder(storage.location({url!r})) as own:
    own.append("metrics.jsonl", [{{"step": 1}}])
    own.write_json(folder.TRAINING_RECORD, own.mark())
    own.append("metrics.jsonl", [{{"step": 2}}])
    own.sync()
    os.kill(os.getpid(), 9)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    killed = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], env=environment)
    assert killed.returncode == -signal.SIGKILL
    with claimed(url) as folder:
        folder.rewind(folder.read_json(TRAINING_RECORD))
        take(folder, 2, 3)
    assert steps(url) == [1, 2, 3]


@on_store
def test_logs_are_uploaded_in_the_background_through_a_failure_of_the_store(url, monkeypatch, caplog):
    monkeypatch.setattr(logs, "INTERVAL", 0.05)
    with claimed(url) as folder:
        with failing(lambda *_: OSError("down")), monkeypatch.context() as patch:
            take(folder, 1)
            wait_for(lambda: "Training continues" in caplog.text)
            take(folder, 2)
            patch.setattr(storage, "RETRY_SECONDS", 0.2)
            with pytest.raises(StoreError, match="down"):
                folder.sync()
        wait_for((folder.path / "metrics.jsonl").exists)
        assert steps(url) == [1, 2]
        take(folder, 3)
        errors = iter([OSError("down")] * 2)
        with failing(lambda _, options: options.get("Key", "").endswith(".jsonl") and next(errors, None)):
            folder.sync()
        assert steps(url) == [1, 2, 3]


@on_store
def test_only_the_new_rows_of_a_long_log_travel(url):
    with claimed(url) as folder:
        folder.append("completions.jsonl", [{"step": 1, "completion": "x" * 6 * 2**20}])
    with claimed(url) as folder, failing(lambda *_: None) as calls:
        folder.append("completions.jsonl", [{"step": 2}])
        folder.sync()
    assert sum(len(options.get("Body", b"")) for _, options in calls) < 10_000
    assert steps(url, "completions.jsonl") == [1, 2]


@on_store
def test_what_another_process_writes_is_seen_at_once(url):
    path = pickle.loads(pickle.dumps(location(url) / "checkpoints"))
    other = storage.impatient_client(path)
    for count in (1, 2):
        other.pipe_file(f"{path.path}/{count}", b"")
        assert len(list(path.iterdir())) == count


@on_store
def test_the_server_listens_on_loopback_only(url):
    [server] = [child for child in psutil.Process().children() if url and child.name() == "minio"][-1:]
    assert {own.laddr.ip for own in server.net_connections() if own.status == "LISTEN"} - {"::1"} == {"127.0.0.1"}


@on_store
@pytest.mark.parametrize(
    ("fault", "message"),
    [("bucket", "no bucket nowhere"), ("key", "credentials"), ("closed", "address"), ("silent", "address")],
)
def test_a_store_that_cannot_be_used_is_named_within_seconds(url, monkeypatch, fault, message):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        if fault == "key":
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-key")
        elif fault != "bucket":
            port = free_port() if fault == "closed" else silent.getsockname()[1]
            use_environment(monkeypatch, client_environment(port))
        forget_clients()
        start = time.monotonic()
        with pytest.raises(UserError, match=message) as caught:
            choose_folder("s3://nowhere/run" if fault == "bucket" else url, "rloo", remote=True)
    assert time.monotonic() - start < 15
    assert "\n" not in str(caught.value) and "wrong-key" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "remote", "message"),
    [
        ("s3://bucket/run", False, "only the jobs that train"),
        ("s3://me:hunter2@bucket/run", False, "password"),
        ("s3://me:hunter2/x@bucket/run", True, "password"),
        ("s3://bucket/run?sig=hunter2", True, "query"),
        ("s3://", True, "no URL such as"),
        ("s3://bucket/run[1]", True, "no URL such as"),
        ("s4://bucket/run", True, "no such store"),
        ("s3://bucket/run", True, "pip install .*'s3fs>="),
    ],
)
def test_a_url_that_will_not_do_is_refused_before_any_request(monkeypatch, name, remote, message):
    def missing(_):
        raise ImportError("Install s3fs to access S3")

    monkeypatch.setattr(storage, "impatient_client", missing)
    with pytest.raises(UserError, match=message) as caught:
        choose_folder(name, "rloo", remote=remote)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("name", ["a::b", "a[1]?#", "a:b"])
def test_a_local_folder_may_have_any_name(tmp_path, name):
    with claimed(str(tmp_path / name)) as folder:
        take(folder, 1)
        write_final(folder, MODEL)
    assert all((tmp_path / name / own).exists() for own in ("metrics.jsonl", "final/config.json", TRAINING_RECORD))
