import pytest
import torch
from transformers.models.mixtral import modeling_mixtral

from rloom.algorithms.rl.setup import prepare
from rloom.config.grpo import GrpoConfig
from rloom.config.loading import load_config
from rloom.errors import UserError
from rloom.models.causal import CausalLM
from rloom.models.router import RouterLoss
from tests import tiny


def test_a_model_with_another_load_balancing_loss_is_refused(monkeypatch):
    model, usual = CausalLM(tiny.causal("mixtral"), 1.0), modeling_mixtral.load_balancing_loss_func
    RouterLoss(model).check(model, torch.device("cpu"))
    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", lambda *arguments: usual(*arguments) / 2)
    with pytest.raises(UserError, match="MixtralForCausalLM is not the usual one"):
        RouterLoss(model).check(model, torch.device("cpu"))


def test_a_coefficient_for_a_dense_model_is_refused_before_it_loads(base):
    with pytest.raises(UserError, match="no mixture of experts"):
        prepare(load_config(GrpoConfig, base, {"router_aux_loss_coef": 0.1}))
