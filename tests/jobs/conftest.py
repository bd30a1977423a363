"""Actors take seconds to start and tiny models none to load, so the tests here share their actors."""

import gc
import itertools
from contextlib import ExitStack
from pathlib import Path

import pytest

from actors import ranking
from actors.roles import roles_needed, start_workers
from actors.sft import start_workers as start_sft
from cluster.connection import private_ray
from jobs import reward, sft
from jobs.rloo import run_on
from rloom.config.loading import load_config
from rloom.config.reward import RewardConfig
from rloom.config.rloo import RlooConfig
from rloom.config.sft import SftConfig
from rloom.ranking.setup import prepare as prepare_ranking
from rloom.rloo.setup import prepare
from rloom.runs.reports import Callback
from rloom.sft.setup import prepare as prepare_sft


class Run(Callback):
    def __init__(self, folder):
        self.folder, self.steps, self.evaluations = Path(folder), [], []

    def on_step(self, report):
        self.steps.append(report)

    def on_evaluation(self, report):
        self.evaluations.append(report)

    @property
    def completions(self):
        return [[[c.token_ids.tolist() for c in group.completions] for group in step.groups] for step in self.steps]

    def metric(self, name):
        return [step.metrics[name] for step in self.steps]


def swept(groups):
    """DeepSpeed never lets go of an engine, and its full collections would go through those of all earlier runs."""
    for member in (member for group in groups.values() for member in group.members):
        member.actor.__ray_call__.remote(lambda _: (gc.collect(), gc.freeze()))
    return groups


@pytest.fixture(scope="session")
def cluster():
    with private_ray(num_cpus=28, num_gpus=0):
        yield


@pytest.fixture(scope="session")
def train(cluster, base, tmp_path_factory):
    """Runs the job on `workers` warm actors for each role, and returns what happened."""
    pools, numbers, runs = {}, itertools.count(), tmp_path_factory.mktemp("runs")

    def run(workers=1, config=base, callbacks=(), **changes):
        if workers not in pools:
            sizes = {f"{role}.workers": workers for role in ("policy", "reference", "reward", "rollout")}
            others = {"reward_funcs": "a:b", "reward_func_workers": workers}
            if workers == 1:  # only this pool has judges
                others |= {"eval_reward_model_name_or_path": base["reward_model_name_or_path"]}
                others |= {"eval_reward_funcs": "a:c", "eval_dataset_size": 1}
            everything = load_config(RlooConfig, base, sizes, others)
            pools[workers] = stack.enter_context(start_workers(prepare(everything)[0]))
        record = Run(changes.get("output_dir", runs / str(next(numbers))))
        setup, data = prepare(load_config(RlooConfig, config, changes, {"output_dir": record.folder}))
        groups = {role: pools[workers][role] for role in roles_needed(setup)}
        record.summary = run_on(swept(groups), setup, data, [record, *callbacks]).summary
        return record

    run.pools = pools
    with ExitStack() as stack:
        yield run


@pytest.fixture(scope="session")
def train_reward(cluster, reward_base, tmp_path_factory):
    """The same for `rloom reward`."""
    pools, numbers, runs = {}, itertools.count(), tmp_path_factory.mktemp("reward-runs")

    def run(workers=1, rows=None, held_out=None, callbacks=(), **changes):
        record = Run(changes.get("output_dir", runs / str(next(numbers))))
        config = load_config(
            RewardConfig, reward_base, changes, {"output_dir": record.folder, "reward.workers": workers}
        )
        if workers not in pools:
            pools[workers] = stack.enter_context(ranking.start_workers(config))
        record.summary = reward.run_on(
            swept(pools[workers]), *prepare_ranking(config, rows, held_out), [record, *callbacks]
        ).summary
        return record

    with ExitStack() as stack:
        yield run


@pytest.fixture(scope="session")
def tune(cluster, files, tmp_path_factory):
    """The same for `rloom sft`."""
    pools, numbers, runs = {}, itertools.count(), tmp_path_factory.mktemp("sft-runs")
    base = {"model_name_or_path": files.policy, "optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}

    def run(workers, rows, held_out=None, callbacks=(), **changes):
        folder = changes.get("output_dir", runs / str(next(numbers)))
        config = load_config(SftConfig, base, changes, {"output_dir": folder, "policy.workers": workers})
        if workers not in pools:
            pools[workers] = stack.enter_context(start_sft(config))
        result = sft.run_on(swept(pools[workers]), *prepare_sft(config, rows, held_out), callbacks)
        return folder / "final", result.summary

    with ExitStack() as stack:
        yield run
