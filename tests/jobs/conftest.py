"""Fixtures that run jobs. One worker for each role lives in this process, unless a test asks for `actors=True`.

More workers, and dedicated samplers, are Ray actors, which the tests of a file share. An idle one costs CPU too.
"""

import itertools
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import pytest

from actors.rl import ACTORS, roles_needed, start_workers
from actors.trainer import TrainerActor
from cluster.pool import WorkerPool
from jobs import supervised
from jobs.rloo import run_on
from rloom.algorithms.reward_model.algorithm import RewardModelling
from rloom.algorithms.rl.setup import prepare
from rloom.algorithms.sft.algorithm import Sft
from rloom.config.loading import load_config
from rloom.config.reward import RewardConfig
from rloom.config.rloo import RlooConfig
from rloom.config.sft import SftConfig
from rloom.runs.reports import Callback
from tests.in_process import forget_engines, local_groups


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
    for member in (member for group in groups.values() for member in group.members):
        member.actor.__ray_call__.remote(lambda _: forget_engines())
    return groups


@pytest.fixture(scope="module")
def train(cluster, base, tmp_path_factory):
    """Runs the RL job on `workers` for each role, and returns what happened."""
    pools, numbers, runs = {}, itertools.count(), tmp_path_factory.mktemp("runs")

    def pool_of(workers, roles):
        if workers not in pools:
            sizes = {f"{role}.workers": workers for role in ("policy", "reference", "reward", "rollout")}
            others = {"reward_funcs": "a:b", "reward_func_workers": workers}
            if workers == 1:  # only this pool has held-out rewards
                others |= {"eval_reward_model_name_or_path": base["reward_model_name_or_path"]}
                others |= {"eval_reward_funcs": "a:c", "eval_dataset_size": 1}
            everything = load_config(RlooConfig, base, sizes, others)
            with mock.patch.object(WorkerPool, "start"):  # each role starts when a test first needs it
                pools[workers] = stack.enter_context(start_workers(prepare(everything)[0]))
        groups = {role: pools[workers][role] for role in roles}
        if new := [role for role, group in groups.items() if not group.members]:
            groups["policy"].pool.start(new)
        return groups

    def run(workers=1, config=base, callbacks=(), actors=False, schema=RlooConfig, **changes):
        record = Run(changes.get("output_dir", runs / str(next(numbers))))
        setup, data = prepare(load_config(schema, config, changes, {"output_dir": record.folder}))
        roles = roles_needed(setup)
        if actors or workers > 1 or "rollout" in roles:
            started = nullcontext(swept(pool_of(workers, roles)))
        else:
            started = local_groups({role: ACTORS[role] for role in roles})
        with started as groups:
            record.summary = run_on(groups, setup, data, [record, *callbacks]).summary
        return record

    run.pools = pools
    with ExitStack() as stack:
        yield run


@pytest.fixture(scope="module")
def run_supervised(cluster):
    """Runs an algorithm on the workers that its config asks for, and returns the summary."""
    pools = {}

    def run(algorithm, callbacks, actors):
        config = algorithm.setup.config
        role = config.trained_role
        if (workers := getattr(config, role).workers) == 1 and not actors:
            started = local_groups({role: TrainerActor})
        else:
            if (role, workers) not in pools:
                pools[role, workers] = stack.enter_context(supervised.start_workers(config))
            started = nullcontext(swept(pools[role, workers]))
        with started as groups:
            return supervised.run_on(groups, algorithm, callbacks).summary

    with ExitStack() as stack:
        yield run


@pytest.fixture(scope="module")
def train_reward(run_supervised, reward_base, tmp_path_factory):
    """Runs `rloom reward`, and returns what happened."""
    numbers, runs = itertools.count(), tmp_path_factory.mktemp("reward-runs")

    def run(workers=1, rows=None, held_out=None, callbacks=(), actors=False, **changes):
        record = Run(changes.get("output_dir", runs / str(next(numbers))))
        config = load_config(
            RewardConfig, reward_base, changes, {"output_dir": record.folder, "reward.workers": workers}
        )
        record.summary = run_supervised(RewardModelling(config, rows, held_out), [record, *callbacks], actors)
        return record

    return run


@pytest.fixture(scope="module")
def tune(run_supervised, files, tmp_path_factory):
    """Runs `rloom sft`, and returns the final model's folder and the summary."""
    numbers, runs = itertools.count(), tmp_path_factory.mktemp("sft-runs")
    base = {"model_name_or_path": files.policy, "optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}

    def run(workers, rows, held_out=None, callbacks=(), actors=False, **changes):
        folder = changes.get("output_dir", runs / str(next(numbers)))
        config = load_config(SftConfig, base, changes, {"output_dir": folder, "policy.workers": workers})
        return folder / "final", run_supervised(Sft(config, rows, held_out), callbacks, actors)

    return run
