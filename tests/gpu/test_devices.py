"""The CUDA branches on fake CUDA tensors: a tensor on the wrong device raises, and so does a wait for a value."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from rloom.config.schema import FrozenRole
from rloom.engine.engine import Engine
from rloom.engine.ranks import Ranks
from rloom.models import attention_kernels, head, logprobs, packing, varlen
from rloom.models.causal import CausalLM, ForwardMode
from rloom.models.classifier import Classifier
from rloom.models.packing import Row, pack, pack_texts, pad
from rloom.rollout import kv_cache, paged_attention, paged_decoder, sampler
from rloom.rollout.kv_cache import CacheSize
from rloom.rollout.paged_decoder import PagedDecoder
from rloom.rollout.sampler import noise_for
from tests import tiny
from tests.gpu.fake_cuda import CUDA, OneDevice, fake_cuda, moved
from tests.gpu.test_gpu_path import Recorder, without_values
from tests.rloom.rollout.test_decoders import rows_of
from tests.rloom.rollout.test_sampler import PROMPTS, sampler_of

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the tests marked `gpu` use the real one")
ROWS = [Row(np.ones(9, np.int32), [np.ones(n, np.int32) for n in (5, 3)])] * 2


@pytest.fixture(autouse=True)
def _trials_pass(monkeypatch):
    """They compare values."""
    monkeypatch.setattr(varlen, "_trial_fault", lambda *_: None)
    monkeypatch.setattr(attention_kernels, "_trial_fault", lambda *_: None)
    monkeypatch.setattr(head, "_kernel_fault", lambda *_: "Fake tensors have no memory for Triton to read.")
    monkeypatch.setattr(paged_attention, "_trial_fault", lambda *_: "Triton takes no fake tensors.")
    monkeypatch.setattr(head, "fp32_product_obstacle", lambda *_: None)
    yield
    varlen.has_kernel.cache_clear()


def packed(architecture="llama", dtype=torch.bfloat16, lora=False):
    model = tiny.causal(architecture).to(dtype)
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear"), autocast_adapter_dtype=False).eval()
    module = CausalLM(model, 0.7)
    module.set_mode(ForwardMode.PACKED)
    return module


@torch.no_grad()
def measure(module, monkeypatch):
    monkeypatch.setattr(logprobs, "choose_forward_mode", lambda *_: None)
    with fake_cuda(), Recorder() as recorder:
        engine = Engine(torch.nn.Identity(), FrozenRole(zero_stage=0), "bfloat16", Ranks(0, 1, CUDA))
        engine.module = moved(module, CUDA)
        model, groups = logprobs.LogprobRunner(module, engine, 64, 40), tiny.random_groups([(7, [5, 1]), (3, [2, 6])])
        [microbatch] = model.microbatches(groups, np.ones((2, 2), bool))
        output = model.forward(microbatch, entropy=True)
        aligned = output.align([np.zeros(length, np.float32) for length in output.lengths])
        assert ((output.logprobs + output.entropy - aligned) * output.mask).device == CUDA
    return recorder


@torch.no_grad()
def decode(module):
    sampler, rows = sampler_of(tiny.causal(), top_k=5, top_p=0.9), rows_of(PROMPTS, 2)
    with fake_cuda():
        decoder = PagedDecoder(moved(module, CUDA), CacheSize.of(rows, 8, 12, static=True), 16, CUDA, static=True)
        logits = decoder.admit(rows)
        for survivors in ([0, 1, 2, 5, 6, 7], [3, 5]):  # each moves pages into the place of freed ones
            noise = noise_for([np.random.default_rng(0)] * len(logits), 1, tiny.VOCABULARY, CUDA)
            tokens, logprobs = sampler._draw(logits, noise[:, 0])
            decoder.keep(np.array(survivors))
            logits = decoder.step(tokens[: len(survivors)])
    assert {x.device for x in (tokens, logprobs, logits)} == {CUDA}
    assert (logits.shape, logits.dtype) == ((2, tiny.VOCABULARY), torch.float32)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_bfloat16_pass_stays_on_the_gpu_with_its_kernel_and_its_fp32_product(architecture, monkeypatch):
    recorder = measure(packed(architecture), monkeypatch)
    assert recorder.count("_varlen_attn") == 2
    assert [name for name, _ in recorder.calls].count("mm.dtype") == 1


def test_a_pass_without_the_kernel_stays_on_the_gpu(monkeypatch):
    recorder = measure(packed(dtype=torch.float32), monkeypatch)
    assert recorder.count("_varlen_attn") == 0 < recorder.count("_scaled_dot_product_efficient_attention")


@pytest.mark.parametrize(("architecture", "lora"), [("llama", False), ("llama", True), ("gpt2", True)])
def test_prefill_decoding_and_drawing_stay_on_the_gpu(architecture, lora):
    decode(packed(architecture, lora=lora))


@torch.no_grad()
def test_a_reward_models_packed_pass_stays_on_the_gpu():
    module = Classifier(tiny.classifier("llama").to(torch.bfloat16))
    module.set_packing(True)
    with fake_cuda():
        batch = pack_texts([[np.arange(3, 9, dtype=np.int32), np.arange(3, 12, dtype=np.int32)]], CUDA, module.layers)
        assert moved(module, CUDA)(batch=batch, device=CUDA).device == CUDA


@pytest.mark.parametrize("forgetful", [logprobs, packing, sampler, kv_cache, paged_decoder], ids=lambda x: x.__name__)
def test_a_tensor_that_is_left_on_the_host_fails_these_tests(forgetful, monkeypatch):
    monkeypatch.setattr(forgetful, "to_device", lambda values, _: torch.from_numpy(values))
    with pytest.raises(RuntimeError, match=r"(?i)device"):
        measure(packed(), monkeypatch) if forgetful in (logprobs, packing) else decode(packed())


@pytest.mark.parametrize("route", list(ForwardMode))
def test_a_backward_pass_keeps_to_one_device(route, monkeypatch):
    monkeypatch.setattr(varlen, "suits", lambda *_: True)
    module, meta = without_values("llama"), torch.device("meta")
    module.set_mode(route)
    batch = pack(ROWS, meta, module.last_layer) if route is ForwardMode.PACKED else pad(ROWS, meta)
    if route is not ForwardMode.PACKED:  # transformers would read the values of a flat mask
        lines, width = batch.inputs["input_ids"].shape
        batch.inputs["attention_mask"] = torch.ones(lines, 1, width, width, dtype=bool, device=meta)
    with OneDevice():
        module(batch=batch, entropy=True)[0].sum().backward()
        with pytest.raises(RuntimeError, match="mixes the devices"):
            torch.ones(3, device=meta).gather(0, torch.zeros(1, dtype=torch.int64))
    assert all(parameter.grad.is_meta for parameter in module.parameters())
