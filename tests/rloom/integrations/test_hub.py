import pytest

from jobs.commands import SCHEMAS
from rloom import storage
from rloom.config.loading import load_config
from rloom.config.sft import SftConfig
from rloom.errors import RunError, UserError
from rloom.integrations import hub as client
from rloom.integrations.delivery import delivering
from rloom.integrations.requirements import check_requirements
from rloom.pipeline.file import load_pipeline
from rloom.pipeline.stages import check_stages, outputs_of
from rloom.runs.fingerprint import fingerprint_of
from rloom.runs.folder import TRAINING_RECORD, RunFolder, summary_if_complete
from tests import servers

pytestmark = pytest.mark.ray

MODEL = {"README.md": b"---\ntags: [a]\n---\n", "config.json": b"{}", "model.safetensors": b"\x00weights"}


def write_run(folder):
    files = {f"final/{name}": content for name, content in MODEL.items()}
    for name, content in (files | {TRAINING_RECORD: b"{}", "summary.json": b'{"steps": 1}'}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_run(tmp_path / "my-run")


def config_of(folder, **changes):
    return load_config(SftConfig, {"model_name_or_path": "m", "output_dir": str(folder), "push_to_hub": True}, changes)


def deliver(folder, job=lambda: None, **changes):
    check_requirements(config := config_of(folder, **changes))
    with delivering(config):
        job()


@pytest.mark.parametrize(
    ("changes", "name", "private"),
    [
        ({}, "ann/my-run", True),
        ({"hub_model_id": "tuned", "hub_private_repo": False}, "ann/tuned", False),
        ({"hub_model_id": "ann/tuned", "hub_private_repo": True}, "ann/tuned", True),
    ],
)
def test_the_model_is_uploaded_once(hub, folder, changes, name, private):
    deliver(folder, **changes)
    deliver(folder, **changes)
    assert (hub.repositories, hub.commits) == ({name: {"private": private, "files": MODEL}}, 1)


def test_an_extended_run_is_uploaded_again(hub, folder):
    deliver(folder)
    deliver(folder, job=lambda: (RunFolder(folder).retire_final(1), write_run(folder)))
    assert hub.commits == 2


def test_a_model_in_an_object_store_is_uploaded(hub, tmp_path):
    deliver(write_run(storage.location(f"memory://bucket/{tmp_path.name}")), hub_model_id="tuned")
    assert hub.repositories["ann/tuned"]["files"] == MODEL


def test_an_earlier_model_is_replaced_whole_and_other_files_stay(hub, folder, caplog):
    earlier = dict.fromkeys(("adapter_config.json", "model-00001-of-00002.safetensors", "LICENSE"), b"old")
    hub.repositories["ann/my-run"] = {"private": False, "files": earlier}
    deliver(folder)
    assert hub.repositories["ann/my-run"] == {"private": False, "files": MODEL | {"LICENSE": b"old"}}
    assert "holds a model already" in caplog.text


@pytest.mark.parametrize(
    ("token", "changes", "faults", "message"),
    [
        ("", {}, {}, "there is none. Run `hf auth login`"),
        ("hf_expired", {}, {}, "does not accept your token"),
        (servers.READ_TOKEN, {}, {}, "may only read"),
        (servers.WRITE_TOKEN, {"hub_model_id": "bob/new"}, {}, "may not write to bob/new"),
        (servers.WRITE_TOKEN, {"hub_model_id": "bob/public"}, {}, "may not write to bob/public"),
        (servers.WRITE_TOKEN, {"hub_model_id": "public", "hub_private_repo": True}, {}, "exists and is public"),
        (servers.WRITE_TOKEN, {}, {"whoami": servers.status(503)}, "cannot use the Hub: .*503"),
        (servers.WRITE_TOKEN, {}, {"whoami": servers.stall}, "cannot use the Hub: no answer"),
    ],
)
def test_what_would_stop_the_upload_is_found_before_training(hub, folder, monkeypatch, token, changes, faults, message):
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(client, "PATIENCE", 0.2 if servers.stall in faults.values() else 60)
    hub.repositories |= {name: {"private": False, "files": {}} for name in ("ann/public", "bob/public")}
    hub.faults = faults
    with pytest.raises(UserError, match=message) as refusal:
        deliver(folder, job=lambda: pytest.fail("it trained"), **changes)
    assert "hf_" not in str(refusal.value)


@pytest.mark.parametrize("fault", [{"/lfs/objects": servers.status(400)}, {"/commit/": servers.hang_up}])
def test_a_failed_upload_loses_nothing_and_is_tried_again_also_by_a_pipeline(hub, folder, fault):
    hub.faults = fault
    with pytest.raises(RunError, match=f"(?s)upload to ann/my-run failed.*`--output_dir {folder}`, tries again"):
        deliver(folder)
    assert {file.name: file.read_bytes() for file in (folder / "final").iterdir()} == MODEL
    assert summary_if_complete(folder, outputs_of(config_of(folder))) is None
    hub.faults = {}
    deliver(folder)
    assert hub.repositories["ann/my-run"]["files"] == MODEL
    assert summary_if_complete(folder, outputs_of(config_of(folder)))


def test_a_job_that_fails_uploads_nothing(hub, folder):
    with pytest.raises(ZeroDivisionError):
        deliver(folder, job=lambda: 1 / 0)
    assert hub.commits == 0


def test_a_pipeline_checks_its_last_stages_upload_before_its_first_runs(hub, monkeypatch):
    defaults = {"model_name_or_path": "m", "dataset_name": "org/data"}
    file = {"defaults": defaults, "stages": {"sft": {}, "reward": {"push_to_hub": True, "hub_model_id": "one"}}}
    with pytest.raises(UserError, match="Stage `reward`: `sft` uploads to one too"):
        check_stages(load_pipeline(SCHEMAS, file, {"push_to_hub": True, "hub_model_id": "one"}))
    monkeypatch.setenv("HF_TOKEN", servers.READ_TOKEN)
    with pytest.raises(UserError, match=r"Stage `reward`.*may only read"):
        check_stages(load_pipeline(SCHEMAS, file))


def test_none_of_the_keys_makes_it_another_run(folder):
    keys = {"report_to": "wandb", "tracker_timeout": 1, "merge_lora": True, "merge_dtype": "float32"}
    config = config_of(folder, **keys, hub_model_id="a/b", hub_private_repo=True)
    assert fingerprint_of(config) == {"model_name_or_path": "m"}
