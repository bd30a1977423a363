import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import psutil
import pytest
import torch
from rich.console import Console
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from benchmarks.gpu import fast_paths, preparation
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.results import Comparison, fast_paths_table
from benchmarks.gpu.runs import Run, Runner, TimeShare, share_time
from benchmarks.gpu.workloads import FAST_PATHS, HYBRID, LONG, SYSTEMS, TLDR, WORKLOADS, small
from rloom.algorithms.rl.setup import prepare
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.fast_paths import FastPath, is_enabled
from tests.forking.server import PYTHON

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
NEVER = float("inf")


@pytest.mark.parametrize(
    ("workload", "parameters"), [(TLDR, 1_011_781_632), (HYBRID, 752_393_024), (LONG, 1_543_714_304)], ids=WORKLOADS
)
def test_the_full_models_have_the_published_sizes_and_a_plan_that_fits_an_h100(workload, parameters, tmp_path):
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(preparation.model_config(workload)).num_parameters() == parameters
    config = preparation.write_workload(replace(workload, architecture=small(workload).architecture), tmp_path, CPU)
    preparation.model_config(workload).save_pretrained(tmp_path / "policy")
    classifier = [AutoModelForSequenceClassification.__name__]
    preparation.model_config(workload, num_labels=1, architectures=classifier).save_pretrained(tmp_path / "reward")

    plan = preparation.plan(workload, config, {"device": "NVIDIA H100 80GB HBM3", "gpu_memory": 81559 * 2**20})
    assert 16 * parameters < plan["estimate"]["peak_gpu_memory"] < 81559 * 2**20
    assert workload.steps * plan["estimate"]["step_time"] < workload.seconds["rloom"]
    passes = 5 + workload.has_reward_model  # sampling, the reference, and three for training
    assert plan["flops_per_token"]["completion"] == pytest.approx(2 * parameters * passes, rel=0.15)


@pytest.mark.parametrize("workload", [small(workload) for workload in WORKLOADS.values()], ids=WORKLOADS)
def test_the_job_reads_the_prompts_and_the_stop_tokens_as_they_were_made(workload, tmp_path):
    setup, data = prepare(load_config(RlooConfig, preparation.write_workload(workload, tmp_path, CPU)))
    shortest, longest = workload.prompt_lengths
    assert len(data.train.prompts) == workload.steps * workload.prompts_per_step
    assert all(shortest <= len(prompt.token_ids) <= longest for prompt in data.train.prompts)
    assert list(setup.stop_ids) == preparation.stop_ids(workload)
    assert (setup.reward_model is not None) == workload.has_reward_model


def test_random_weights_stop_at_the_rate_that_gives_the_long_tail():
    workload = replace(LONG, architecture={**LONG.architecture, "hidden_size": 192, "num_hidden_layers": 1})
    torch.manual_seed(0)
    # As widely spread logits as those of the full model, whose spread grows with the root of its width.
    config = preparation.model_config(workload, initializer_range=0.02 * 8**0.5)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_config(config)(torch.randint(config.vocab_size, (1, 32))).logits
    stopping = logits.softmax(-1)[..., preparation.stop_ids(workload)].sum(-1).mean().item()
    lengths = np.random.default_rng(0).geometric(stopping, 10_000).clip(max=LONG.max_completion_length)
    assert lengths.mean() == pytest.approx(LONG.mean_completion_length, rel=0.1)
    assert np.quantile(lengths, 0.98) == LONG.max_completion_length > 4 * np.median(lengths)


def test_runs_that_all_hang_keep_the_deadline_and_each_gets_some_time():
    ours, theirs = ([workload.seconds[system] for workload in WORKLOADS.values()] for system in SYSTEMS)
    expected, now = [*ours, HYBRID.seconds[FAST_PATHS] + LONG.seconds[FAST_PATHS], *theirs], 0.0
    for number in range(len(expected)):
        share = share_time(now, 430, expected[number:])
        assert now + 30 < share.end <= share.limit <= 430
        now = share.limit


def test_time_that_a_run_leaves_goes_to_the_later_ones():
    assert share_time(0, 400, [1, 1, 2]).end == 100
    assert share_time(10, 400, [1, 2]).end == 140
    assert share_time(20, 400, [2]) == TimeShare(400, 400)


@pytest.fixture
def runner(tmp_path):
    return Runner(3, TimeShare(NEVER, NEVER), None, tmp_path, tmp_path / "log", lambda: None)


def script(runner, steps, then):
    """A command that logs so many steps and the start of another, and then runs this code."""
    lines = '{"step_time": 1}\n' * steps + '{"step_'
    write = f"open({str(runner.folder / 'metrics.jsonl')!r}, 'a').write({lines!r})"
    return [sys.executable, "-c", f"import os, subprocess, sys, time; {write}; {then}"]


def test_a_crash_keeps_the_finished_steps_and_the_error(runner):
    runner.measure(run := Run(), script(runner, 2, "sys.exit('illegal memory access')"))
    assert (run.status, len(run.steps), run.error) == ("failed", 2, "illegal memory access\n")


def test_a_run_past_its_share_ends_with_its_first_timed_step(runner):
    replace(runner, share=TimeShare(0, NEVER)).measure(run := Run(), script(runner, 2, "time.sleep(600)"))
    assert (run.status, len(run.steps), run.error) == ("finished", 2, None)


def test_a_hung_run_is_stopped_with_all_its_processes_and_keeps_its_steps(runner):
    class OnceItHangs:
        end = NEVER
        limit = property(lambda _: 0 if runner.log.read_text().endswith("\n") else NEVER)

    child = "subprocess.Popen(['sleep', '600'], start_new_session=True)"
    command = script(runner, 1, f"print({child}.pid, flush=True); time.sleep(600)")
    replace(runner, share=OnceItHangs()).measure(run := Run(), command)
    assert (run.status, len(run.steps)) == ("timed out", 1)
    for _ in range(600):
        if not any(p.pid == int(run.error) and p.info["status"] != "zombie" for p in psutil.process_iter(["status"])):
            return
        time.sleep(0.1)
    pytest.fail("its child is still there")


@pytest.mark.parametrize(
    ("error", "status", "microbatch"), [("CUDA out of memory.", "finished", 2), ("no kernel image", "failed", 8)]
)
def test_the_microbatch_is_halved_only_after_running_out_of_memory(runner, error, status, microbatch):
    def command(size):
        return script(runner, 1, f"sys.exit({error!r})") if size > 2 else script(runner, 3, "")

    runner.measure_halving(run := Run(), command, 8)
    assert (run.status, run.microbatch) == (status, microbatch)


def test_the_peak_is_the_most_that_nvidia_smi_showed(runner, tmp_path, monkeypatch):
    """The command is busy until `nvidia-smi` has seen it so."""
    busy = tmp_path / "busy"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nif rm {busy}; then echo 40000; else echo 5; fi\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    work = f"touch {busy}; while [ -e {busy} ]; do sleep 0.05; done"
    replace(runner, gpu="0").measure(run := Run(), ["sh", "-c", work])
    assert run.peak_gpu_memory == 40000 * 2**20


def test_the_figures_leave_out_the_first_step_and_count_a_prompt_once():
    def steps(*entries):
        names = "step_time", "completions/tokens", "num_tokens", "completions/max_length"
        return [dict(zip(names, entry, strict=True)) for entry in entries]

    comparison = Comparison(TLDR, plan={"flops_per_token": {"prompt": 3, "completion": 5}})
    comparison.runs["rloom"].steps = steps((50, 10, 410, 9), (1, 100, 550, 7), (3, 300, 970, 8))
    comparison.runs["trl"].steps = steps((9, 90, 130, 9))
    figures = comparison.figures("rloom", peak_flops=1000)
    assert (figures["step_time"], figures["tokens_per_second"], figures["prompt_tokens"]) == (2, 100, 20)
    assert figures["share_of_peak_flops"] == (3 * 20 + 5 * 200) / 2 / 1000
    assert comparison.figures("trl", 1000)["timed_steps"] == 0
    assert comparison.speedup() is None
    comparison.runs["trl"].steps += steps((4, 100, 270, 9))
    assert comparison.speedup() == 4


def test_every_fast_path_of_one_gpu_is_timed():
    others = {"overlap_comm", "fused_head"}  # several GPUs; and without it a long group's logits would not fit
    assert {switch.path for switch in fast_paths.SWITCHES} == set(get_args(FastPath)) - others | {"cuda_graphs"}


def test_a_fast_path_is_timed_on_and_off_and_an_error_spares_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr("rloom.fast_paths._disabled", set())
    preparation.write_workload(small(HYBRID), tmp_path, CPU)

    def training_pass(timer):
        if not is_enabled("packing"):
            raise torch.OutOfMemoryError(f"no room for {timer._model.mode.value}")
        return 1.0

    monkeypatch.setattr(fast_paths.Timer, "_training_pass", training_pass)
    training, decoding = timings = list(fast_paths.timings(small(HYBRID), tmp_path, CPU))
    assert (training["on"], training["error"]) == (1.0, "OutOfMemoryError: no room for padded batches")
    with (console := Console(width=200)).capture() as shown:
        console.print(fast_paths_table({"timings": timings}))
    assert f"{decoding['off'] / decoding['on']:.2f}x" in shown.get() and "no room" in shown.get()


def test_without_a_gpu_it_points_to_the_small_size(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "`--small` runs the same code on a CPU" in capsys.readouterr().err


@pytest.mark.ray
def test_the_small_size_measures_both_systems(forking, tmp_path):
    flags = ["--small", "--workloads", "long", "--seconds", "1800", "--output_dir", str(tmp_path)]
    job = subprocess.run([*PYTHON, "-m", "benchmarks.gpu", *flags], cwd=ROOT, capture_output=True, text=True)
    assert job.returncode == 0, job.stdout + job.stderr
    results = json.loads((tmp_path / "results.json").read_text())["workloads"]["long"]
    ours, theirs = (results[system]["figures"] for system in SYSTEMS)
    assert ours["prompt_tokens"] == theirs["prompt_tokens"]
    whole = small(LONG).prompts_per_step * small(LONG).num_generations * small(LONG).max_completion_length
    for figures in (ours, theirs):
        assert figures["timed_steps"] == 1
        assert 0 < figures["completions/tokens"] < whole / 2  # both heed all the stop tokens
        assert (
            0 < sum(figures[f"time/{phase}"] for phase in ("sample", "score", "train")) <= figures["step_time"] + 1e-6
        )
        assert figures["share_of_peak_flops"] > 0
    assert results["estimate"]["step_time"] > 0
    paths = json.loads((tmp_path / "results.json").read_text())[FAST_PATHS]
    assert [timing["path"] for timing in paths["timings"]] == ["packing", "packing", "traced_decoding"]
    assert paths["warnings"] == []
    assert f"{results['speedup']:.2f}x" in job.stdout
