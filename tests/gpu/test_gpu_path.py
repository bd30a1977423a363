"""What a CPU can show of the path that GPUs take."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rloom import fast_paths
from rloom.engine import zero
from rloom.models import varlen
from rloom.models.causal import CausalLM, ForwardMode
from rloom.models.packing import Row, pack
from rloom.records import SamplingSeed
from rloom.rollout.kv_cache import CacheSize
from rloom.rollout.paged_decoder import PagedDecoder
from tests import tiny
from tests.gpu.kernels_by_definition import varlen_by_definition
from tests.rloom.models.hosted import hosted
from tests.rloom.models.test_forward_modes import assert_matches_plain
from tests.rloom.rollout.test_decoders import rows_of
from tests.rloom.rollout.test_sampler import PROMPTS, sampler_of
from tests.training import train_step

PACKED = ["llama", "qwen2", "gpt2", "gpt_neox"]


@pytest.fixture
def kernel(monkeypatch):
    """Takes the variable-length route. The list gets the tokens of each call."""
    calls = []

    def use(**changes):
        def counted(query, *arguments, **options):
            calls.append(len(query))
            return varlen_by_definition(query, *arguments, **options, **changes)

        monkeypatch.setattr(varlen, "varlen_attn", counted)
        return calls

    monkeypatch.setattr(varlen, "has_kernel", lambda *_: True)
    varlen._trial_fault.cache_clear()
    yield use
    varlen._trial_fault.cache_clear()


@pytest.mark.parametrize("architecture", PACKED)
def test_one_variable_length_call_a_layer_gives_the_logprobs_and_gradients_of_plain_passes(architecture, kernel):
    calls = kernel()
    model = hosted(tiny.causal(architecture))
    calls.clear()
    assert_matches_plain(model, tiny.causal(architecture), 1.0)
    assert calls == [7 + 1 + 4 + (4 + 8) + (1 + 5 + 2)] * 2


def test_a_kernel_that_aligns_its_mask_otherwise_fails_its_trial_and_is_not_used(kernel, caplog):
    calls = kernel(diagonal=0)
    assert_matches_plain(hosted(tiny.causal()), tiny.causal(), 1.0)
    assert len(calls) == 1
    assert "failed its trial" in caplog.text


def test_a_kernel_that_raises_anything_fails_its_trial_and_is_not_used(kernel, caplog):
    kernel(unknown_argument=True)
    assert_matches_plain(hosted(tiny.causal()), tiny.causal(), 1.0)
    assert "failed its trial. varlen_by_definition() got an unexpected keyword" in caplog.text


def test_a_kernel_that_takes_no_grouped_heads_is_given_a_key_head_for_each_query_head(kernel, monkeypatch):
    def as_in_torch_2_11(query, key, value, *sizes, scale, window_size):
        heads.append((query.shape[1], key.shape[1], value.shape[1]))
        return varlen_by_definition(query, key, value, *sizes, scale=scale, window_size=window_size)

    heads = []
    monkeypatch.setattr(varlen, "varlen_attn", as_in_torch_2_11)
    monkeypatch.setattr(varlen, "_TAKES_GROUPED_HEADS", False)
    assert_matches_plain(hosted(tiny.causal()), tiny.causal(), 1.0)
    assert heads == [(4, 4, 4)] * 5  # the trial, and two layers in the start-up probe and in the pass


@pytest.mark.parametrize(
    ("path", "route"),
    [("varlen_attention", ForwardMode.PACKED), ("packing", ForwardMode.PADDED), ("fused_head", ForwardMode.PLAIN)],
)
def test_a_disabled_fast_path_is_not_taken(path, route, kernel, monkeypatch):
    monkeypatch.setattr(fast_paths, "_disabled", {path})
    calls, model = kernel(), hosted(tiny.causal())
    assert_matches_plain(model, tiny.causal(), 1.0)
    assert (model.model.mode, calls) == (route, [])


class Recorder(TorchDispatchMode):
    """The operators that run, with the shapes of their tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.__name__, [tuple(x.shape) for x in args if isinstance(x, torch.Tensor)]))
        return function(*args, **(kwargs or {}))

    def count(self, *names):
        return sum(name.split(".")[0] in names for name, _ in self.calls)


def without_values(architecture):
    """On the meta device, whatever would wait for a GPU raises, since there is no value to wait for."""
    module = CausalLM(tiny.causal(architecture, pad_token_id=0).to("meta", torch.bfloat16), 1.0)
    module.set_mode(ForwardMode.PACKED)
    return module


@pytest.mark.parametrize("architecture", PACKED)
def test_a_training_pass_never_waits_for_the_device_and_fits_torchs_own_kernel(architecture, monkeypatch):
    monkeypatch.setattr(varlen, "suits", lambda *_: True)
    module, rows = without_values(architecture), [Row(np.ones(9, np.int32), [np.ones(n, np.int32) for n in (5, 3)])] * 7
    with Recorder() as recorder:
        module(batch=pack(rows, torch.device("meta"), module.last_layer), entropy=True)[0].sum().backward()
    assert recorder.count("_varlen_attn") == recorder.count("_varlen_attn_backward") == 2
    assert not any(shape[-2:] == (7 * 15, 7 * 15) for _, shapes in recorder.calls for shape in shapes)
    assert all(parameter.grad is not None for parameter in module.parameters())


@pytest.mark.parametrize("architecture", PACKED)
@torch.no_grad()
def test_decoding_and_drawing_never_wait_for_the_device_and_keep_their_shapes(architecture):
    meta, sampler = torch.device("meta"), sampler_of(tiny.causal(), top_k=5, top_p=0.9)
    rows = rows_of(PROMPTS[::3], 4)
    decoder = PagedDecoder(without_values(architecture), CacheSize.of(rows, 8, 12, static=True), 64, meta, static=True)
    logits, passes = decoder.admit(rows), []
    decode = decoder._decode

    def recorded(*inputs):
        with Recorder() as recorder:
            passes.append(recorder.calls)
            return decode(*inputs)

    decoder._decode = recorded
    for live in (8, 7, 5):
        decoder.keep(np.arange(live))
        logits = decoder.step(sampler._draw(logits[:live], torch.empty(live, 3, 3, device=meta))[0])
    assert passes[0] == passes[1] == passes[2]


@pytest.mark.parametrize(("stage", "dtype"), [(0, "float32"), (1, "bfloat16"), (2, "bfloat16"), (3, "bfloat16")])
def test_a_steps_waits_for_the_device_do_not_grow_with_the_parameters(stage, dtype, policy_of, tmp_path):
    def waits(layers):
        path = tiny.save(tmp_path / str(layers), tiny.causal(num_hidden_layers=layers), tiny.word_tokenizer())
        policy = policy_of(model_name_or_path=path, dtype=dtype, optim="sgd", **{"policy.zero_stage": stage})
        step = tiny.random_groups([(5, [3, 4])]), np.array([[0.0, 1.0]]), None
        train_step(policy, *step)  # in which stage 3 has its ranks compare the order of their parameters
        with Recorder() as recorder:
            train_step(policy, *step)
        return recorder.count("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero")

    assert waits(3) == waits(1) > 0


def test_stage_three_gathers_once_a_rollout(policy_of, monkeypatch):
    partition = zero.import_deepspeed().runtime.zero.partition_parameters
    policy, gathers = policy_of(**{"policy.zero_stage": 3}), []
    for parameter in policy.engine.module.parameters():
        assert parameter.ds_status is partition.ZeroParamStatus.NOT_AVAILABLE
        for name in ("all_gather", "all_gather_coalesced"):
            own = getattr(parameter, name)
            monkeypatch.setattr(parameter, name, lambda *a, own=own, **k: gathers.append(1) or own(*a, **k))
    [groups] = policy.sample(PROMPTS, 4, SamplingSeed(0, 1), parts=1)
    assert max(len(c.token_ids) for group in groups for c in group.completions) > 2
    assert len(gathers) == 1
