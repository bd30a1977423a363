from dataclasses import replace

import pytest

from rloom.algorithms.sft.algorithm import prepare
from rloom.algorithms.sft.trainer import SftTrainer
from rloom.config.loading import load_config
from rloom.config.roles import Hardware, resolve_trained
from rloom.config.sft import SftConfig
from tests.demonstrations import TEXTS

ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}


@pytest.fixture
def sft_of(alone):
    """The trainer of `rloom sft`, and all of its samples."""

    def build(model, rows=TEXTS, **changes):
        setup, data = prepare(load_config(SftConfig, ONE_STEP, {"model_name_or_path": model}, changes), rows)
        setup = replace(setup, config=resolve_trained(setup.config, "policy", Hardware(1)))
        return SftTrainer(setup, alone), data.train.samples(slice(None))

    return build
