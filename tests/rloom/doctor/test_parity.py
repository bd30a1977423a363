"""Each check notices the faults of its own path, also those that a start-up trial lets through."""

from dataclasses import replace

import pytest
import torch

from rloom import fast_paths
from rloom.doctor import harness, parity
from rloom.doctor.parity import run_check
from rloom.engine.engine import TrainingEngine
from rloom.engine.ranks import Ranks
from rloom.models import attention_kernels, head, head_columns, recurrent, recurrent_kernels, tiles, varlen
from rloom.rollout import paged_attention, paged_decoder, sampler, states, tracing
from tests.rloom.models.test_recurrent_kernels import install  # noqa: F401

pytestmark = pytest.mark.slow
CPU = Ranks.alone()
SAMPLED_LOGPROBS = {f"{kind} error of the sampler's log-probs" for kind in ("mean", "largest")}


@pytest.fixture(autouse=True)
def _short_texts(monkeypatch):
    monkeypatch.setattr(harness, "_SHAPES", [(1, [1, 2, 9, 5]), (33, [12, 1, 7, 16])])
    monkeypatch.setattr(harness, "_PROMPT_LENGTHS", [3, 20, 8])
    monkeypatch.setitem(harness._SETTINGS, "max_completion_length", 16)


def failures(result):
    """What each failed finding measured."""
    return {finding.text.partition(":")[0] for finding in result.findings if finding.status == "failed"}


def failed_models(result):
    return {finding.case.split()[0].rstrip(",") for finding in result.findings if finding.status == "failed"}


def obstacle_of(path):
    """Take the CPU for a GPU on which the path's kernel has passed its trial."""
    return lambda *_: None if fast_paths.is_enabled(path) else "It is turned off."


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention_that_is_wrong_only_in_its_gradient_fails_in_either_precision(dtype, monkeypatch):
    assert run_check("attention", CPU, dtypes=[dtype]).status == "passed"
    own = tiles.TiledKernel.backward
    monkeypatch.setattr(tiles.TiledKernel, "backward", lambda *inputs: (*own(*inputs)[:2], None))
    assert failures(run_check("attention", CPU, dtypes=[dtype])) == {"relative error of the gradient"}


def test_a_wrong_gradient_of_the_head_fails_it_and_its_setting_spares_the_others(monkeypatch):
    own = head._ChunkedLogprobs.backward
    monkeypatch.setattr(head._ChunkedLogprobs, "backward", lambda ctx, up, other: own(ctx, 1.01 * up, other))
    result = run_check("fused_head", CPU)
    assert failures(result) == {"relative error of the gradient"}
    assert run_check("attention", CPU, result.avoided_by).status == "skipped"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_wrong_top_k_logprobs_and_a_wrong_gradient_of_them_fail_the_head(dtype, monkeypatch):
    assert run_check("fused_head", CPU, dtypes=[dtype]).status == "passed"
    own, lumped = head_columns._LumpedSoftmax.gradient, head_columns.lumped_logprobs
    monkeypatch.setattr(head_columns._LumpedSoftmax, "gradient", lambda *inputs: 1.02 * own(*inputs))
    monkeypatch.setattr(head_columns, "lumped_logprobs", lambda *inputs: lumped(*inputs).bfloat16().float())
    expected = {"largest error of the teacher's log-probs", "relative error of the gradient"}
    assert failures(run_check("fused_head", CPU, dtypes=[dtype])) == expected


def test_a_wrong_gradient_of_a_soft_cap_or_of_the_sinks_fails_in_the_models_that_have_them(monkeypatch):
    own_cap, own_sinks = attention_kernels.DenseKernel.backward, attention_kernels._Attention.backward

    def with_another_cap(kernel, *inputs):
        return own_cap(replace(kernel, softcap=kernel.softcap and 1.1 * kernel.softcap), *inputs)

    monkeypatch.setattr(attention_kernels.DenseKernel, "backward", with_another_cap)
    monkeypatch.setattr(attention_kernels._Attention, "backward", lambda *inputs: (*own_sinks(*inputs)[:3], None, None))
    assert failed_models(run_check("attention", CPU)) == {"gemma2", "gpt_oss"}


def test_an_efficient_kernel_that_drops_a_windows_mask_fails_its_own_line(monkeypatch):
    class Unmasked(attention_kernels.CpuFlashKernel):
        def backward(self, *inputs):
            return attention_kernels.CpuFlashKernel(self.scale, self.causal or self.mask is not None).backward(*inputs)

    own, obstacle = attention_kernels.fastest_kernel, obstacle_of("efficient_attention")
    monkeypatch.setattr(attention_kernels, "efficient_obstacle", obstacle)
    monkeypatch.setattr(attention_kernels, "fastest_kernel", lambda *inputs: own(*inputs) if obstacle() else Unmasked)
    result = run_check("efficient_attention", CPU)
    assert (failed_models(result), result.avoided_by) == ({"gpt_oss"}, {"disabled_fast_paths": ["efficient_attention"]})
    assert run_check("attention", CPU).status == "passed"


def test_head_kernels_that_are_wrong_under_a_cap_fail_their_own_line(monkeypatch):
    class Wrong(head.RunningSoftmax):
        def gradient(self, *arguments):
            return (1.01 if self.rule.cap else 1) * super().gradient(*arguments)

    monkeypatch.setattr(head, "kernel_obstacle", obstacle_of("head_kernels"))
    monkeypatch.setattr(head, "_FusedSoftmax", Wrong)
    assert failed_models(run_check("head_kernels", CPU)) == {"gemma2"}


def test_a_paged_kernel_that_ignores_sinks_and_caps_fails_its_own_line(monkeypatch):
    def kernel(query, completions, prompts, scale, options, tables, positions):
        heads = paged_attention.Heads(query.shape[1], prompts[0].shape[1], query.shape[2], query.shape[2])
        attend = paged_attention.PlainPagedAttention(tables, positions, heads, options.window)
        return attend(query, completions, prompts, scale, replace(options, softcap=None, sinks=None))

    monkeypatch.setattr(paged_attention, "obstacle", obstacle_of("paged_attention"))
    monkeypatch.setattr(paged_attention, "attend_with_kernel", kernel)
    assert failed_models(run_check("paged_attention", CPU)) == {"gemma2", "gpt_oss"}
    assert run_check("decoding", CPU).status == "passed"


def test_a_trace_fails_if_it_is_never_replayed_or_goes_wrong_after_its_trials(monkeypatch):
    assert failures(run_check("traced_decoding", CPU)) == {"Decoding ran without a trace"}  # the texts are too short
    own = tracing.TraceRunner._replay

    def drifting(self, inputs):
        return own(self, inputs) * (1.01 if len(inputs[0]) in self._tried else 1)

    monkeypatch.setattr(tracing, "_STEPS_BEFORE_TRACING", 2)
    monkeypatch.setattr(tracing.TraceRunner, "_replay", drifting)
    assert failures(run_check("traced_decoding", CPU)) == SAMPLED_LOGPROBS


def test_recurrent_layers_fail_if_no_gradient_reaches_a_prompts_state_or_decoding_keeps_old_states(monkeypatch):
    own = recurrent._Stage.run
    monkeypatch.setattr(recurrent._Stage, "run", lambda self, inputs, state: own(self, inputs, state.detach()))
    monkeypatch.setattr(states.StateCache, "advance", lambda _: None)
    result = run_check("recurrent_layers", CPU)
    assert failed_models(result) == {"qwen3_5", "lfm2"}
    assert failures(result) >= SAMPLED_LOGPROBS | {"relative error of the gradient"}


def test_recurrent_kernels_are_tested_where_they_are_installed(install, monkeypatch):  # noqa: F811
    assert "Not installed: flash-linear-attention" in run_check("recurrent_kernels", CPU).summary
    calls = install()
    monkeypatch.setattr(parity, "is_installed", lambda _: True)
    assert run_check("recurrent_kernels", CPU).status == "passed"
    assert set(calls) == {"causal_conv1d_fn", "chunk_gated_delta_rule"}

    own = recurrent_kernels._fast_delta_rule  # its trial has passed by now
    monkeypatch.setattr(recurrent_kernels, "_fast_delta_rule", lambda *inputs: own(*inputs[:2], inputs[2].detach()))
    result = run_check("recurrent_kernels", CPU)
    assert (failed_models(result), failures(result)) == ({"qwen3_5"}, {"relative error of the gradient"})


def test_a_kernel_that_fell_back_does_not_pass(monkeypatch):
    assert run_check("varlen_attention", CPU).status == "skipped"
    monkeypatch.setattr(varlen, "has_kernel", lambda *_: True)  # a CPU has none, so its trial fails
    result = run_check("varlen_attention", CPU)
    varlen._trial_fault.cache_clear()
    assert failures(result) == {"The kernel is not used"}
    assert result.avoided_by == {"disabled_fast_paths": ["varlen_attention"]}


def test_a_sampler_that_reports_true_logprobs_but_draws_greedily_fails(monkeypatch):
    monkeypatch.setattr(sampler, "draw", lambda probabilities, noise: probabilities.argmax(dim=-1))
    assert failures(run_check("decoding", CPU)) == {"bias of the drawn tokens, in standard errors"}


def test_a_sampler_that_keeps_its_first_weights_fails_in_the_second_rollout(monkeypatch):
    own, first = sampler.Sampler.sample, {}

    def stale(self, *arguments):
        return first.setdefault(self, own(self, *arguments))

    monkeypatch.setattr(sampler.Sampler, "sample", stale)
    failed = {finding.case for finding in run_check("decoding", CPU).findings if finding.status == "failed"}
    assert failed == {f"{model}, after the weights changed" for model in ("llama, float32", "gpt_neox, float32, LoRA")}


@pytest.mark.parametrize(("check", "models"), [("decoding", 3), ("recurrent_layers", 2)])
def test_a_reply_that_is_read_wrongly_fails_the_episodes_of_each_model(check, models, monkeypatch):
    own = paged_decoder.PagedDecoder.resume

    def backwards(self, tokens):
        return own(self, {key: ids[::-1].copy() for key, ids in tokens.items()})

    monkeypatch.setattr(paged_decoder.PagedDecoder, "resume", backwards)
    failed = {finding.case for finding in run_check(check, CPU).findings if finding.status == "failed"}
    assert len(failed) == models and all(case.endswith(", episodes") for case in failed)


def test_a_gradient_that_zero_scales_wrongly_fails(alone, monkeypatch):
    own = TrainingEngine.backward
    monkeypatch.setattr(TrainingEngine, "backward", lambda self, loss: own(self, 1.001 * loss))
    assert failures(run_check("zero", alone)) == {"relative error of the gradient"}


def test_a_device_on_which_plain_transformers_is_wrong_cannot_widen_the_limits(monkeypatch):
    own = torch.nn.Embedding.forward

    def wrong(self, ids):
        return own(self, ids if self.weight.dtype == torch.float64 else ids // 2)

    monkeypatch.setattr(torch.nn.Embedding, "forward", wrong)
    assert "mean error of the log-probs of plain transformers itself" in failures(run_check("attention", CPU))
