"""Running the same command again."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from jobs import sft
from rloom import storage
from rloom.errors import RunError, Stopped, UserError
from rloom.runs.folder import TRAINING_RECORD, lock_folder
from tests import preferences, tiny
from tests.jobs.interruptions import ADAM, After, assert_unharmed, column, stop_after
from tests.oracles import relative_error, saved

pytestmark = pytest.mark.ray

RUN = ADAM | {"max_steps": 4}
LORA = {"use_peft": True, "lora_target_modules": "all-linear"}
AHEAD = {"rollout.workers": 1, "max_staleness": 2}
TEN_ROWS = [{"prompt": row["prompt"], "completion": " good film"} for row in tiny.prompt_rows(10)]
TUNING = ADAM | {"batch_size": 4, "num_train_epochs": 2}


def steps_saved(folder):
    return sorted(int(file.parent.name[5:]) for file in folder.glob("checkpoints/step-*[0-9]/manifest.json"))


def contents(folder):
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def start(train):
    return saved(train(max_steps=1, learning_rate=0).folder / "final")


@pytest.fixture(scope="module")
def unbroken(train):
    return train(**RUN).folder


@pytest.mark.parametrize("method", [{}, LORA], ids=["full", "LoRA"])
def test_a_run_goes_on_at_another_worker_count_and_stage(train, tmp_path, method):
    start = saved(train(**method, max_steps=1, learning_rate=0).folder / "final")
    unbroken, layouts = train(**RUN, **method).folder, [(2, 3), (1, 2)]
    for name, ((workers, stage), (later_workers, later_stage)) in {"a": layouts, "b": layouts[::-1]}.items():
        settings = RUN | method | {"output_dir": tmp_path / name}
        with pytest.raises(Stopped, match="resumes after step 2"):
            train(workers, **settings, **{"policy.zero_stage": stage}, callbacks=[stop_after(2)])
        rest = train(later_workers, **settings, **{"policy.zero_stage": later_stage})
        assert [report.step for report in rest.steps] == [3, 4]
        assert_unharmed(rest.folder, unbroken, start)


@pytest.mark.parametrize("changes", [{"num_iterations": 2}, AHEAD], ids=["two updates a step", "rollouts in flight"])
def test_a_run_goes_on_from_every_step(train, start, tmp_path, changes):
    settings = RUN | changes | {"save_steps": 1, "save_total_limit": None}
    whole = train(**settings).folder
    assert steps_saved(whole) == [1, 2, 3, 4]
    for step in range(5):
        # As a kill leaves it: with logs that run past the checkpoint.
        later = [f"step-{number}" for number in range(step + 1, 5)]
        folder = shutil.copytree(
            whole, tmp_path / str(step), ignore=shutil.ignore_patterns("final", "summary.json", *later)
        )
        rest = train(1 + step % 2, **settings, output_dir=folder)
        assert len(rest.steps) == 4 - step
        assert max(rest.metric("sampling/sampling_logp_difference/mean"), default=0) < 1e-4 or changes is AHEAD
        assert_unharmed(folder, whole, start)


def test_the_first_rollout_after_a_resume_has_the_restored_weights(train, start, unbroken, tmp_path):
    settings = RUN | {"rollout.workers": 1, "output_dir": tmp_path}
    with pytest.raises(Stopped) as stop:
        train(**settings, callbacks=[stop_after(3, signal.SIGINT)])
    assert stop.value.signal == signal.SIGINT
    assert train(**settings).metric("sampling/sampling_logp_difference/mean")[0] < 1e-4
    assert_unharmed(tmp_path, unbroken, start)


def test_ten_rows_in_batches_of_four_go_on_in_the_middle_of_an_epoch(tune, start, tmp_path):
    whole, summary = tune(1, TEN_ROWS, **TUNING)
    with pytest.raises(Stopped):
        tune(2, TEN_ROWS, **TUNING, output_dir=tmp_path, callbacks=[stop_after(2)])
    assert tune(1, TEN_ROWS, **TUNING, output_dir=tmp_path)[1]["num_tokens"] == summary["num_tokens"]
    assert column(tmp_path, "tokens") == column(whole.parent, "tokens")
    assert_unharmed(tmp_path, whole.parent, start)


def test_a_reward_model_goes_on_and_keeps_its_held_out_spread(train_reward, reward_base, tmp_path):
    settings = RUN | {"batch_size": 2, "held_out": preferences.PAIRS}
    whole = train_reward(**settings)
    with pytest.raises(Stopped):
        train_reward(2, **settings, output_dir=tmp_path, callbacks=[stop_after(1)])
    train_reward(**settings, output_dir=tmp_path)
    (tmp_path / "summary.json").unlink()  # as if it had been killed at the very end
    again = train_reward(**settings, output_dir=tmp_path)
    assert again.steps == []
    assert again.summary["score_std"] == pytest.approx(whole.summary["score_std"], rel=1e-3)
    assert_unharmed(tmp_path, whole.folder, saved(Path(reward_base["model_name_or_path"])))


def test_a_finished_run_stays_as_it_is_and_a_larger_max_steps_extends_it(train, start, tmp_path, capsys):
    settings = ADAM | {"lr_scheduler_type": "constant"}
    train(**settings, max_steps=2, output_dir=tmp_path)
    before, short = contents(tmp_path), saved(tmp_path / "final")
    assert train(**settings, max_steps=2, output_dir=tmp_path).steps == []
    assert "has finished already" in capsys.readouterr().out
    with pytest.raises(UserError, match="past this run's last step, 1"):
        train(**settings, max_steps=1, output_dir=tmp_path)
    assert contents(tmp_path) == before

    train(**settings, max_steps=4, output_dir=tmp_path)
    assert_unharmed(tmp_path, train(**settings, max_steps=4).folder, start)
    assert saved(tmp_path / "final-step-2").equal(short)


def test_a_change_is_refused_with_the_difference_unless_it_is_asked_for(train, tmp_path):
    settings = RUN | {"output_dir": tmp_path / "run"}
    with pytest.raises(Stopped):
        train(**settings, callbacks=[stop_after(1)])
    before = contents(tmp_path)
    others = tiny.write_jsonl(tmp_path / "others.jsonl", [{"prompt": f"{prompt} a"} for prompt in tiny.PROMPTS])
    model = tiny.save(tmp_path / "model", tiny.causal(seed=5, tie_word_embeddings=True), tiny.word_tokenizer())
    for change, message in [
        ({"beta": 0.3}, "beta: 0.1 -> 0.3"),
        ({"dataset_name": others}, "data: 5 rows"),
        ({"model_name_or_path": model}, "model_name_or_path: sha256"),
    ]:
        with pytest.raises(UserError, match=message):
            train(**settings | change)
    assert contents(tmp_path / "run") == before
    rest = train(**settings | {"learning_rate": 0, "resume_with_changes": True})
    assert rest.metric("learning_rate") == [0, 0, 0]


def test_its_own_config_yaml_is_the_same_run_and_a_live_job_keeps_others_out(train, start, unbroken, tmp_path):
    with pytest.raises(Stopped):
        train(**RUN, output_dir=tmp_path, callbacks=[stop_after(1)])
    with lock_folder(tmp_path, TRAINING_RECORD), pytest.raises(UserError, match="Another run is writing"):
        train(**RUN, output_dir=tmp_path)
    train(config=tmp_path / "config.yaml", output_dir=tmp_path)
    assert_unharmed(tmp_path, unbroken, start)


def test_a_damaged_checkpoint_is_named_and_passed_over(train, start, unbroken, tmp_path, caplog):
    with pytest.raises(Stopped):
        train(**RUN, save_steps=1, output_dir=tmp_path, callbacks=[stop_after(3)])
    assert steps_saved(tmp_path) == [2, 3]
    [shard] = tmp_path.glob("checkpoints/step-3/shard-*")
    data = bytearray(shard.read_bytes())
    data[-9] ^= 1
    shard.write_bytes(data)
    assert len(train(2, **RUN, output_dir=tmp_path).steps) == 2
    assert f"{shard} does not match its checksum" in caplog.text
    assert_unharmed(tmp_path, unbroken, start)


def test_the_best_checkpoint_is_kept_and_can_be_exported(tune, start, tmp_path):
    # The held-out rows start like the others, and then contradict them.
    held_out = [row | {"completion": " good soup"} for row in TEN_ROWS]
    settings = ADAM | {"learning_rate": 0.02, "lr_scheduler_type": "constant", "batch_size": 10, "eval_steps": 1}
    _, summary = tune(1, TEN_ROWS, held_out, **settings, max_steps=12, save_total_limit=1, output_dir=tmp_path)
    losses, best = column(tmp_path, "eval_loss"), summary["best_step"]
    assert (best, summary["best_eval_loss"]) == (1 + losses.index(min(losses)), min(losses))
    assert steps_saved(tmp_path) == [best, 12]
    checkpoint = str(tmp_path / f"checkpoints/step-{best}")
    exported, _ = tune(2, TEN_ROWS, held_out, **settings, max_steps=best, resume_from_checkpoint=checkpoint)
    expected, _ = tune(1, TEN_ROWS, held_out, **settings, max_steps=best, save_strategy="no")
    assert relative_error(saved(exported) - start, saved(expected) - start) < 1e-3
    assert not (expected.parent / "checkpoints").exists()


def test_saves_come_by_the_clock_too(tune):
    assert steps_saved(tune(1, TEN_ROWS, **TUNING, save_minutes=1e-9, save_total_limit=3)[0].parent) == [4, 5, 6]
    assert steps_saved(tune(1, TEN_ROWS, **TUNING, save_strategy="epoch")[0].parent) == [3, 6]


def test_a_full_disk_is_named_and_leaves_the_earlier_checkpoint_whole(train, start, unbroken, tmp_path, monkeypatch):
    def fill():
        """Step 2's folder is made, and its first shard goes to a device that is always full."""
        make = storage.make_folder

        def made(folder):
            make(folder)
            Path(folder.path, "shard-00000-00000.safetensors").symlink_to("/dev/full")

        monkeypatch.setattr(storage, "make_folder", made)

    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    with pytest.raises(RunError, match=r"Cannot write .*step-.*No space left.*Free some"):
        train(**RUN, save_steps=1, output_dir=tmp_path, callbacks=[After({1: fill})])
    monkeypatch.undo()
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["step-1"]
    assert_unharmed(train(**RUN, output_dir=tmp_path).folder, unbroken, start)


def test_the_model_is_written_even_if_the_last_checkpoint_is_not(train, start, unbroken, tmp_path, caplog):
    train(**RUN, output_dir=tmp_path, callbacks=[After({3: (tmp_path / "checkpoints").touch})])
    assert "The last step has no checkpoint" in caplog.text
    assert_unharmed(tmp_path, unbroken, start)


def test_the_schedule_keeps_its_place_when_the_updates_per_step_change(train, unbroken, tmp_path):
    with pytest.raises(Stopped):
        train(**RUN, num_iterations=3, save_steps=1, output_dir=tmp_path, callbacks=[stop_after(2)])
    with pytest.raises(UserError, match="has got to step 2"):
        train(**RUN, num_iterations=3, output_dir=tmp_path, resume_from_checkpoint=f"{tmp_path}/checkpoints/step-1")
    rest = train(**RUN, output_dir=tmp_path, resume_with_changes=True)
    assert rest.metric("learning_rate") == column(unbroken, "learning_rate")[2:]


def test_a_run_in_an_object_store_stops_and_goes_on(cluster, files, tune, start, store, tmp_path):
    settings = {"model_name_or_path": files.policy, "output_dir": store.url, "save_steps": 1} | TUNING
    with pytest.raises(Stopped):
        sft.run(settings, train_dataset=TEN_ROWS, callbacks=[stop_after(4)])
    summary = sft.run(settings, train_dataset=TEN_ROWS).summary
    assert sft.run(settings, train_dataset=TEN_ROWS).summary["loss"] == summary["loss"]
    remote = storage.location(store.url)
    remote.fs.get(f"{remote.path}/", str(tmp_path), recursive=True)
    assert steps_saved(tmp_path) == [5, 6]
    assert_unharmed(tmp_path, tune(1, TEN_ROWS, **TUNING)[0].parent, start)
    secret = store.environment["AWS_SECRET_ACCESS_KEY"].encode()
    assert not any(secret in data for _, data in contents(tmp_path).values())


def test_a_checkpoint_of_format_version_1_resumes(train, tmp_path):
    """Every release must pass this with the files as they are: they stand for users' stored runs."""
    kept = shutil.copytree(Path(__file__).parents[1] / "fixtures/checkpoint-v1", tmp_path / "kept")
    settings = json.loads((kept / "settings.json").read_text())
    settings |= {key: str(kept / settings[key]) for key in settings if key.endswith(("_path", "dataset_name"))}
    rest = train(2, config=settings, output_dir=kept / "stopped")
    assert [report.step for report in rest.steps] == [3, 4]
    assert_unharmed(kept / "stopped", kept / "unbroken", saved(kept / "policy"))
