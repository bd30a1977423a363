import pytest
import torch
from transformers.models.mixtral import modeling_mixtral

from rloom.algorithms.rl.setup import prepare
from rloom.config.grpo import GrpoConfig
from rloom.config.loading import load_config
from rloom.errors import UserError
from rloom.models.causal import CausalLM, ForwardMode
from rloom.models.router import RouterLoss
from tests import families, oracles, tiny
from tests.rloom.models.hosted import hosted


@pytest.mark.parametrize("mode", ForwardMode, ids=lambda mode: mode.name)
@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_each_sequences_loss_and_gradient_are_those_of_transformers_on_it_alone(family, mode):
    runner, plain = hosted(families.eager(family)), families.eager(family)
    runner.model.set_mode(mode)
    groups = tiny.random_groups([(7, [5, 1, 9]), (1, [2, 1, 3])])
    output = runner.forward(*runner.microbatches(groups), router=RouterLoss(runner.model))
    texts = [[*groups[at].prompt.token_ids, *groups[at].completions[sample].token_ids] for at, sample in output.keys]
    expected = torch.stack([plain(torch.tensor([text]), output_router_logits=True).aux_loss for text in texts])
    torch.testing.assert_close(output.router_losses.float(), expected, atol=2e-5, rtol=0)
    ((output.router_losses + expected) * torch.arange(1, 7)).sum().backward()
    assert oracles.relative_error(oracles.gradient(runner.model.pretrained), oracles.gradient(plain)) < 1e-4


def test_a_model_with_another_load_balancing_loss_is_refused(monkeypatch):
    model, usual = CausalLM(tiny.causal("mixtral"), 1.0), modeling_mixtral.load_balancing_loss_func
    RouterLoss(model).check(model, torch.device("cpu"))
    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", lambda *arguments: usual(*arguments) / 2)
    with pytest.raises(UserError, match="MixtralForCausalLM is not the usual one"):
        RouterLoss(model).check(model, torch.device("cpu"))


def test_a_coefficient_for_a_dense_model_is_refused_before_it_loads(base):
    with pytest.raises(UserError, match="no mixture of experts"):
        prepare(load_config(GrpoConfig, base, {"router_aux_loss_coef": 0.1}))
