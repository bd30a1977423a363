"""Each check notices the faults of its own path, also those that a start-up trial lets through."""

import pytest
import torch

from rloom.doctor import parity
from rloom.doctor.parity import run_check
from rloom.engine.engine import TrainingEngine
from rloom.engine.ranks import Ranks
from rloom.models import head, tiles, varlen
from rloom.rollout import sampler

pytestmark = pytest.mark.slow
CPU = Ranks.alone()


@pytest.fixture(autouse=True)
def _short_texts(monkeypatch):
    monkeypatch.setattr(parity, "_SHAPES", [(1, [1, 2, 9, 5]), (20, [12, 1, 7, 16])])
    monkeypatch.setattr(parity, "_PROMPT_LENGTHS", [3, 20, 8])
    monkeypatch.setitem(parity._SETTINGS, "max_completion_length", 16)


def failures(result):
    """What each failed finding measured."""
    return {finding.text.partition(":")[0] for finding in result.findings if finding.status == "failed"}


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
