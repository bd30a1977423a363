"""Logits near -100, as GPT-2's are, have steps of 0.5 in bfloat16."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from rloom import fast_paths
from rloom.models import head
from rloom.records import SamplingSeed
from tests import oracles, tiny
from tests.rloom.models.hosted import hosted
from tests.rloom.rollout.test_sampler import PROMPTS, sampler_of


def in_bfloat16(shift, lora=False):
    """A `shift` of all logits changes no probability."""
    model = tiny.causal()
    model.lm_head.bias = torch.nn.Parameter(torch.full((tiny.VOCABULARY,), shift))
    model = model.to(torch.bfloat16)
    settings = LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    return get_peft_model(model, settings, autocast_adapter_dtype=False).eval() if lora else model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", ["packed", "packing", "fused_head", "lora on the head"])
def test_the_size_of_the_logits_changes_no_logprob_on_any_route(way, monkeypatch):
    monkeypatch.setattr(fast_paths, "_disabled", {way})

    def logprobs(shift):
        sampled = sampler_of(in_bfloat16(shift, "lora" in way)).sample(list(enumerate(PROMPTS)), 2, SamplingSeed(0, 1))
        measured = hosted(in_bfloat16(shift, "lora" in way)).logprobs(sampled).sums(sampled)
        return np.concatenate([measured.ravel(), *(c.sampler_logprobs for g in sampled for c in g.completions)])

    np.testing.assert_allclose(logprobs(-100.0), logprobs(0.0), atol=2e-4)


@pytest.mark.parametrize("chunked", [True, False])
def test_logprobs_are_those_of_exact_logits_and_gradients_are_near_them(chunked, monkeypatch):
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 16 * 7 * 50)
    monkeypatch.setattr(head, "_UPCAST_ELEMENTS", 16 * 30)
    torch.manual_seed(0)
    layer, targets = torch.nn.Linear(16, 130, dtype=torch.bfloat16), torch.arange(7) * 21
    layer.weight.data -= 1
    hidden = (6 + torch.randn(7, 16)).bfloat16().requires_grad_()
    inputs = hidden, layer.weight, layer.bias
    expected, _ = head.pick(torch.nn.functional.linear(*(x.double() for x in inputs)), targets, entropy=False)
    assert (head.pick(layer(hidden).float(), targets, entropy=False)[0] - expected).abs().mean() > 0.05

    if chunked:
        actual, _ = head.ChunkedHead(layer, head.LogitRule(1.0))(hidden, targets, entropy=False)
    else:
        head.keep_logits_in_fp32(layer)
        actual, _ = head.pick(layer(hidden), targets, entropy=False)
    torch.testing.assert_close(actual, expected.float(), atol=1e-4, rtol=0)
    ours, theirs = (oracles.flat(torch.autograd.grad(x.sum(), inputs)).float() for x in (actual, expected))
    assert oracles.relative_error(ours, theirs) < 0.01


@pytest.mark.parametrize("fault", [None, "rounds", "raises"])
def test_the_gpus_product_is_used_only_if_it_passes_its_trial(fault, monkeypatch):
    def product(left, right, out_dtype):
        if fault == "raises":
            raise TypeError("mm() got an unexpected keyword argument")
        return (left @ right).to(out_dtype) if fault else left.to(out_dtype) @ right.to(out_dtype)

    gpu, to = torch.device("cuda:0"), torch.Tensor.to
    monkeypatch.setattr(torch, "mm", product)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, where: tensor if where == gpu else to(tensor, where))
    assert (head.fp32_product_obstacle.__wrapped__(gpu, torch.bfloat16) is None) == (fault is None)
