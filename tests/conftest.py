import gc
import logging
import os
import sys
from types import SimpleNamespace

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DS_ACCELERATOR": "cpu"}
# Tiny tensors gain nothing from a second thread, and other tests need its core.
os.environ |= {"OMP_NUM_THREADS": "1", "GOMP_SPINCOUNT": "0"}
os.environ.pop("RAY_ADDRESS", None)

from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import settings
from ray._private.node import Node

from cluster.connection import private_ray
from rloom.algorithms.reward_model import algorithm as ranking
from rloom.algorithms.rl.policy import Policy
from rloom.algorithms.rl.setup import prepare
from rloom.config.loading import load_config
from rloom.config.reward import RewardConfig
from rloom.config.rloo import RlooConfig
from rloom.config.roles import Hardware, resolve_roles, resolve_trained
from rloom.installation import TRACKER_MODULES
from rloom.integrations.tracker_protocol import NO_TELEMETRY
from tests import preferences, tiny
from tests.clusters import QUIET_RAY
from tests.forking import server
from tests.in_process import forget_engines, process_group
from tests.object_store import s3_server, store  # noqa: F401
from tests.servers import hub  # noqa: F401

# TRL's trainers would import every tracker's client that is installed.
os.environ |= NO_TELEMETRY | QUIET_RAY
sys.modules |= dict.fromkeys(TRACKER_MODULES)
gc.set_threshold(server.GC_THRESHOLD)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The files that need Ray are the long ones. They go first, so that pytest's processes end at about one time."""
    with_ray = {item.path for item in items if item.get_closest_marker("ray")}
    items.sort(key=lambda item: item.path not in with_ray)


@pytest.fixture(autouse=True)
def _after_earlier_engines():
    forget_engines()


@pytest.fixture(autouse=True)
def _log_everything(caplog):
    caplog.set_level(logging.INFO, logger="rloom")


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return SimpleNamespace(
        policy=tiny.save(folder / "policy", tiny.causal(tie_word_embeddings=True), tiny.word_tokenizer()),
        reward=tiny.save(folder / "reward", tiny.classifier(), tiny.encoder_tokenizer()),
        prompts=tiny.write_jsonl(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in tiny.PROMPTS]),
    )


@pytest.fixture(scope="session")
def base(files):
    """The settings of a tiny run. With plain SGD, the change in the weights shows the gradient, scale included."""
    return {
        "model_name_or_path": files.policy,
        "reward_model_name_or_path": files.reward,
        "dataset_name": files.prompts,
        "prompts_per_step": 3,
        "num_generations": 4,
        "max_completion_length": 8,
        "max_steps": 2,
        "beta": 0.1,
        "optim": "sgd",
        "learning_rate": 0.01,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "seed": 1,
    }


@pytest.fixture
def alone():
    with process_group() as ranks:
        yield ranks


@pytest.fixture(scope="session")
def forking():
    """From here on, a new Ray's workers are forked. A fork could not use a GPU, and only Linux has been tried."""
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        if sys.platform == "linux" and not torch.cuda.is_available():
            for name, value in stack.enter_context(server.serving()).items():
                patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def cluster(forking):
    with ExitStack() as stack:
        with mock.patch.object(Node, "start_log_monitor"):  # it would poll the log of every worker that there ever was
            stack.enter_context(private_ray(num_cpus=28, num_gpus=0))
        yield


@pytest.fixture
def setup_of(base):
    def build(**changes):
        setup, _ = prepare(load_config(RlooConfig, base, changes))
        return setup.with_config(
            resolve_roles(setup.config, dict.fromkeys(("policy", "reference", "reward"), Hardware(1)))
        )

    return build


@pytest.fixture
def policy_of(setup_of, alone):
    return lambda **changes: Policy(setup_of(**changes), alone)


@pytest.fixture(scope="session")
def reward_base(files, tmp_path_factory):
    """The settings of one SGD step on a causal model that has a head already, with all rows in the batch."""
    folder = tmp_path_factory.mktemp("preferences")
    return {
        "model_name_or_path": tiny.save(folder / "model", tiny.classifier("llama"), tiny.word_tokenizer()),
        "dataset_name": tiny.write_jsonl(folder / "pairs.jsonl", preferences.PAIRS),
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": 1.0,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
    }


@pytest.fixture
def ranking_of(reward_base):
    """The setup and the data of `rloom reward`."""

    def build(rows=None, held_out=None, **changes):
        setup, data = ranking.prepare(load_config(RewardConfig, reward_base, changes), rows, held_out)
        return replace(setup, config=resolve_trained(setup.config, "reward", Hardware(1))), data

    return build
