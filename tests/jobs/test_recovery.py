"""Failures while a job runs. Each role's workers are replaced in place, so the shared ones stay usable."""

import signal
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from actors.rollout import AsyncRollout
from actors.starting import start_roles
from actors.trainer import TrainerActor
from jobs import supervised
from rloom.algorithms.sft.algorithm import Sft
from rloom.config.loading import load_config
from rloom.config.sft import SftConfig
from rloom.errors import RunError
from rloom.runs.reports import Callback
from tests import tiny
from tests.demonstrations import TEXTS
from tests.jobs.interruptions import ADAM, After, assert_unharmed, column, signal_worker
from tests.oracles import saved

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def start(train):
    return saved(train(max_steps=1, learning_rate=0).folder / "final")


def recoveries(folder):
    return [(row["kind"], row["role"], row.get("steps_lost")) for row in tiny.read_jsonl(folder / "recoveries.jsonl")]


def test_a_killed_worker_that_holds_no_state_is_replaced_and_no_step_is_lost(train, start, tmp_path):
    roles = ("reference", "reward", "reward_funcs", "rollout")
    settings = ADAM | {"max_steps": 6, "rollout.workers": 1, "max_staleness": 1, "prompts_per_step": 5}
    settings |= {"reward_funcs": [lambda completions: [text.count("o") for text in completions]]}
    kills = After({step: lambda role=role: signal_worker(tmp_path, role) for step, role in enumerate(roles, 1)})
    train(**settings, output_dir=tmp_path, callbacks=[kills])
    assert recoveries(tmp_path) == [("died", role, 0) for role in roles]
    assert_unharmed(tmp_path, train(**settings).folder, start)


def test_a_sampler_that_dies_during_several_updates_gets_its_old_weights_again(train, start, tmp_path):
    class Killer(Callback):
        """It stops the sampler as a rollout is queued, so that the policy has moved on by the time that it dies."""

        def __init__(self, take):
            self.calls, self._take = 0, take

        def __call__(self, dedicated, order):
            self.calls += 1
            if self.calls == 4:
                pid = signal_worker(tmp_path, "rollout", number=signal.SIGSTOP)
                self.on_step = lambda report: report.step == 3 and psutil.Process(pid).kill()
            self._take(dedicated, order)

    settings = ADAM | {"max_steps": 5, "rollout.workers": 1, "max_staleness": 1, "num_iterations": 2}
    killer = Killer(AsyncRollout._queue)
    with mock.patch.object(AsyncRollout, "_queue", lambda *arguments: killer(*arguments)):
        train(**settings, output_dir=tmp_path, callbacks=[killer])
    assert recoveries(tmp_path) == [("died", "rollout", 0)]
    assert_unharmed(tmp_path, train(**settings).folder, start)


def test_a_killed_reward_model_goes_back_to_a_save_that_was_written_but_not_yet_committed(
    train_reward, reward_base, tmp_path
):
    def kill():
        while not any(tmp_path.glob("checkpoints/step-2/shard-*")):
            time.sleep(0.05)
        time.sleep(1)
        signal_worker(tmp_path, "reward")

    settings = ADAM | {"max_steps": 4, "batch_size": 2, "save_steps": 2}
    train_reward(**settings, actors=True, output_dir=tmp_path, callbacks=[After({2: kill})])
    assert recoveries(tmp_path) == [("died", "reward", 0)]
    assert_unharmed(tmp_path, train_reward(**settings).folder, saved(Path(reward_base["model_name_or_path"])))


def test_a_killed_rank_and_a_stopped_one_send_the_run_back_to_its_last_checkpoint(train, start, tmp_path):
    settings, stopped = ADAM | {"max_steps": 7, "save_steps": 3, "policy.zero_stage": 3}, []
    faults = {
        2: lambda: signal_worker(tmp_path, "policy", 1),
        5: lambda: stopped.append(signal_worker(tmp_path, "policy", 1, signal.SIGSTOP)),
    }
    run = train(2, **settings, hang_timeout=6, output_dir=tmp_path, callbacks=[After(faults)])
    assert recoveries(tmp_path) == [("died", "policy", 2), ("hung", "policy", 2)]
    assert "policy rank 1 on node 127.0.0.1 has not answered" in column(tmp_path, "cause", "recoveries.jsonl")[1]
    assert not psutil.pid_exists(*stopped)
    assert [report.step for report in run.steps] == list(range(1, 8))
    assert_unharmed(tmp_path, train(**settings).folder, start)


def test_an_error_in_the_users_code_is_not_retried_and_the_last_step_is_saved(train, start, tmp_path):
    def fussy(completions, trainer_state, marker=str(tmp_path / "broken")):
        import os

        if trainer_state.global_step == 2 and os.access(marker, os.F_OK):
            raise ConnectionError("gloo, NCCL, out of memory")  # whatever it says
        return [text.count("o") for text in completions]

    settings = ADAM | {"max_steps": 4, "rollout.workers": 1, "max_staleness": 1, "reward_funcs": [fussy]}
    (tmp_path / "broken").touch()
    with pytest.raises(RunError, match="`fussy`"):
        train(**settings, output_dir=tmp_path / "run")
    assert not (tmp_path / "run/recoveries.jsonl").exists()
    (tmp_path / "broken").unlink()
    assert len(train(**settings, output_dir=tmp_path / "run").steps) == 2
    assert_unharmed(tmp_path / "run", train(**settings).folder, start)


def test_a_gradient_that_is_not_finite_skips_its_step_and_several_in_a_row_stop_the_run(train, tmp_path, caplog):
    def huge_in(steps):
        return lambda completions, trainer_state: [
            len(text) * (1e38 if trainer_state.global_step + 1 in steps else 1) for text in completions
        ]

    run = train(2, **ADAM, max_steps=5, reward_funcs=[huge_in((2, 4))], max_skipped_steps=2)
    assert run.metric("skipped_steps") == [0, 1, 1, 2, 2]
    assert "step 2 is not finite" in caplog.text
    assert saved(run.folder / "final").isfinite().all()
    with pytest.raises(RunError, match="not finite in 3 steps in a row"):
        train(**ADAM, max_steps=9, reward_funcs=[huge_in(range(2, 9))], output_dir=tmp_path)
    assert column(tmp_path, "step") == [1, 2, 3, 4]


def test_out_of_memory_halves_the_budget_and_a_deadlock_is_a_hang_and_restarts_are_bounded(
    cluster, files, tune, start, tmp_path
):
    class Ailing(TrainerActor):
        def train_step(self, samples):
            budget, updates = self._trainer._setup.config.max_tokens_per_microbatch, self._trainer.engine.updates
            if updates == 0:  # slow, but at work
                deadline = time.monotonic() + 3 * (budget > 32)
                while time.monotonic() < deadline:
                    pass
            if updates == 2 and budget > 32:
                torch.empty(2**50)
            if updates == 4:
                time.sleep(600)
            return super().train_step(samples)

    settings = ADAM | {"max_steps": 5, "batch_size": 3}
    own = {"model_name_or_path": files.policy, "output_dir": tmp_path, "save_steps": 4, "hang_timeout": 2}
    config = load_config(SftConfig, settings, own, {"max_tokens_per_microbatch": 64, "max_restarts": 1})
    with (
        start_roles(config, {"policy": Ailing}) as workers,
        pytest.raises(RunError, match=r"no progress(.|\n)*max_restarts"),
    ):
        supervised.run_on(workers, Sft(config, TEXTS))
    assert recoveries(tmp_path) == [("out of memory", "policy", 0), ("hung", "policy", 0), ("hung", "policy", None)]
    assert column(tmp_path, "recovered", "recoveries.jsonl") == [True, True, False]
    assert "halved to 32" in column(tmp_path, "cause", "recoveries.jsonl")[0]
    tune(1, TEXTS, **settings, output_dir=tmp_path)
    assert_unharmed(tmp_path, tune(1, TEXTS, **settings)[0].parent, start)


def test_a_failure_in_the_answers_for_the_report_is_a_warning_and_an_extended_run_answers_again(
    train, tmp_path, caplog
):
    def fails_after_one_step_of_one(completions, trainer_state):
        if trainer_state.global_step == trainer_state.max_steps == 1:
            raise ValueError("not now")
        return [len(text) for text in completions]

    settings = {"reward_funcs": [fails_after_one_step_of_one], "output_dir": tmp_path}
    assert train(**settings, max_steps=1).summary["steps"] == 1
    assert "its report will lack a part" in caplog.text
    assert not (tmp_path / "final_completions.jsonl").exists()
    for steps in (2, 3):
        train(**settings, max_steps=steps)
    assert column(tmp_path, "step", "final_completions.jsonl") == [2, 2, 2, 3, 3, 3]
    assert "answered again with the same random numbers" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("method", "halves_the_batch"),
    [
        ("rloom.rollout.paged_decoder.PagedDecoder.admit", True),
        ("rloom.engine.engine.TrainingEngine.backward", False),
    ],
)
def test_only_running_out_of_memory_in_sampling_halves_the_decoding_batch(
    train, tmp_path, monkeypatch, method, halves_the_batch
):
    monkeypatch.setattr(method, lambda *_: torch.empty(2**50))
    with pytest.raises(RunError, match="ran out of memory"):
        train(max_restarts=0, output_dir=tmp_path)
    [cause] = column(tmp_path, "cause", "recoveries.jsonl")
    assert "`max_tokens_per_microbatch` is halved" in cause
    assert ("`rollout.max_batch_size` is halved to 64" in cause) == halves_the_batch
