"""The doctor's two small RLOO runs: one that must learn through a worker's death, and one that samples with vLLM.

Their coordinator is an actor on a worker node, so that it can be ended, and so that its files are beside the workers.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from actors.doctor import CheckActor, Device, plan_on
from cluster.group import WorkerGroup
from cluster.pool import launch
from rloom.config.loading import read_yaml
from rloom.config.rloo import RlooConfig
from rloom.doctor import task
from rloom.doctor.checks import Settings
from rloom.doctor.results import Case, Finding, Findings
from rloom.installation import is_installed
from rloom.runs.reports import Callback, Report
from rloom.runs.terminal import say

if TYPE_CHECKING:
    from actors.starting import Workers
    from rloom.algorithms.rl.setup import Setup

_SETTINGS = task.SETTINGS | {"reward_func_workers": 1, "num_print_samples": 0, "max_restarts": 1}
_SAVE_STEPS, _KILLED_AFTER = 2, 5
_TOKENS_PER_STEP = 6  # of a completion's 8, so that each step, and the checkpoint, carries groups over
_TEMPERATURE = 0.8
_VLLM_LIMIT = 1e-3  # per token, as in the tests of vLLM. In fp32 its own kernels are less exact than torch's.


@dataclass(frozen=True)
class Site:
    """Where one of the doctor's runs puts its workers and its files."""

    policy_workers: int
    folder: str | None = None  # shared by all nodes; without one, the node's temporary folder serves
    devices: Sequence[Device] = ()  # of one node, if the workers must stay on it; otherwise they are placed as usual


class RunActor(CheckActor):
    """The actor that is the coordinator of one of the doctor's runs."""

    def findings(self, check: str, settings: Settings, site: Site) -> Findings:
        if check == "vllm" and not (is_installed("vllm") or settings.get("rollout.runtime_env")):
            yield Finding("skipped", "vLLM is not installed, and `--rollout.runtime_env` names no environment.")
            return
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if site.folder:
            Path(site.folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="rloom-doctor-", dir=site.folder, ignore_cleanup_errors=True) as folder:
            yield from (_vllm if check == "vllm" else _job)(Path(folder), settings, site)


class _Observer(Callback):
    """A callback that collects the evaluations, and kills a policy worker after step `kills_after`."""

    def __init__(self, workers: Mapping[str, WorkerGroup], kills_after: int | None) -> None:
        self._workers, self._kills_after = workers, kills_after
        self.evaluations: list[Any] = []

    def on_step(self, report: Report) -> None:
        if report.step == self._kills_after:
            say("The doctor now kills a policy worker, on purpose.")
            ray.kill(self._workers["policy"].members[-1].actor)

    def on_evaluation(self, report: Report) -> None:
        self.evaluations.append(report)


def _train(
    folder: Path, settings: Settings, site: Site, rows: Sequence[Any], kills_after: int | None = None
) -> _Observer:
    from jobs import rloo
    from jobs.training import load_settings
    from rloom.algorithms.rl.setup import prepare

    setup, data = prepare(load_settings(RlooConfig, _SETTINGS, settings, {"output_dir": str(folder)}), rows)
    with _start_workers(setup, site) as workers:
        observer = _Observer(workers, kills_after)
        rloo.run_on(workers, setup, data, [observer])
    return observer


def _start_workers(setup: Setup, site: Site) -> Workers:
    from actors.rl import ACTORS, roles_needed, start_workers

    if not site.devices:
        return start_workers(setup)
    config, last = setup.config, len(site.devices) - 1
    devices = [*site.devices, {name: amount for name, amount in site.devices[0].items() if name != "GPU"}]
    ranks = {"policy": range(config.policy.workers or 1), "reference": [last], "rollout": [last]}
    roles = {role: ranks.get(role, [last + 1]) for role in roles_needed(setup)}
    environments = {"rollout": config.rollout.runtime_env} if config.rollout.runtime_env else {}
    return launch(plan_on(devices, roles), {role: ACTORS[role] for role in roles}, 30, environments)


def _job(folder: Path, settings: Settings, site: Site) -> Findings:
    """Check that a small run learns, and that it resumes with its unfinished completions after a worker is killed."""
    overrides, rows = task.build(folder / "model")
    overrides |= {"policy.workers": site.policy_workers, "policy.zero_stage": 2, "reference.workers": 1}
    overrides |= {"save_steps": _SAVE_STEPS, "rollout.tokens_per_step": _TOKENS_PER_STEP}
    _train(folder / "run", settings | overrides, site, rows, _KILLED_AFTER)

    metrics, recoveries = (_read(folder / "run" / name) for name in ("metrics.jsonl", "recoveries.jsonl"))
    yield task.check_rewards([row["reward"] for row in metrics if row["reward"] is not None])
    yield task.check_groups(metrics)
    if (steps := [row["step"] for row in metrics]) != list(range(1, task.STEPS + 1)):
        yield Finding("failed", f"The run logged the steps {steps}, and not each of {task.STEPS} once.")
    if len(recoveries) != 1:
        causes = "".join(f"\n{row['cause']}" for row in recoveries)
        yield Finding("failed", f"One worker was killed, and the run recovered {len(recoveries)} times.{causes}")
    elif recoveries[0]["steps_lost"] >= _KILLED_AFTER:
        yield Finding("failed", "After the kill, the run started again from step 0, and not from its checkpoint.")
    else:
        seconds = recoveries[0]["seconds"]
        yield Finding("passed", f"a killed worker was replaced in {seconds:.0f} s", seconds)


def _vllm(folder: Path, settings: Settings, site: Site) -> Findings:
    """Check vLLM's samples against the weights that should have produced them.

    The first evaluation samples from the weights that the run loaded, and the last from those that it saved.
    """
    from rloom.doctor import models

    # vLLM shares a prompt only in whole blocks, of up to 128 tokens.
    rows = models.prompt_rows([2, 9, 33, 150] * 4)
    overrides = {
        "model_name_or_path": models.save_model(folder / "model", "llama"),
        "beta": 0,
        "temperature": _TEMPERATURE,
    }
    overrides |= {"max_steps": 3, "max_completion_length": 24, "prompts_per_step": 4, "save_strategy": "no"}
    overrides |= {"learning_rate": 5e-3}  # the old weights must be far from the new
    overrides |= {"eval_dataset_size": 8, "eval_steps": 3, "num_generations_eval": 4}
    overrides |= {"policy.workers": 1, "rollout.workers": 1, "rollout.engine": "vllm"}
    first, last = _train(folder / "run", settings | overrides, site, rows).evaluations

    dtype = read_yaml(folder / "run/config.yaml")["dtype"]
    for name, report, weights in (("at first", first, "model"), ("with new weights", last, "run/final")):
        yield Case(f"{dtype}, {name}")
        oracle = models.saved_oracle(folder / weights, dtype, report.groups, _TEMPERATURE)
        yield from replace(oracle, least_limit=_VLLM_LIMIT).compare_samples(report.groups)


def _read(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text("utf-8").splitlines()] if file.exists() else []
