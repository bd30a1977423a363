import numpy as np
import pytest
import torch

from rloom import fast_paths
from rloom.records import SamplingSeed
from rloom.rollout import linear_layers, tracing
from tests import tiny
from tests.gpu.test_graphs import train, with_lora
from tests.rloom.rollout.test_decoders import MODELS, assert_decodes_as_plain, decoders_of, small_pages  # noqa: F401
from tests.rloom.rollout.test_sampler import PROMPTS, sampler_of

pytestmark = pytest.mark.usefixtures("small_pages")


@pytest.fixture(autouse=True)
def _trace_early(monkeypatch):
    monkeypatch.setattr(tracing, "_STEPS_BEFORE_TRACING", 1)


def assert_same_bits(sampler, step=1):
    def logprobs():
        groups = sampler.sample(list(enumerate(PROMPTS)), 3, SamplingSeed(0, step))
        return np.concatenate([completion.sampler_logprobs for group in groups for completion in group.completions])

    traced, traces = logprobs(), sampler.decoders.traces
    sampler.decoders.traces = None
    np.testing.assert_array_equal(traced, logprobs())
    sampler.decoders.traces = traces


@pytest.mark.parametrize("feature", ["grouped heads", "learned positions", "a window", "a soft cap"])
def test_one_trace_gives_plain_logits_while_sequences_and_pages_come_and_go(feature):
    decoders = decoders_of(MODELS[feature](), **{"rollout.max_batch_size": 7})
    assert_decodes_as_plain(decoders, MODELS[feature]())
    assert decoders.traces.obstacle is None
    assert decoders.traces.replays > 20


def test_a_trace_changes_no_bit_and_follows_adapters_and_prepacked_weights(monkeypatch):
    monkeypatch.setattr(linear_layers, "_FEWEST_ELEMENTS", 0)
    sampler = sampler_of(model := with_lora(), (2, 7))
    for step in (1, 2):
        assert_same_bits(sampler, step)
        train(model)
    assert sampler.decoders.traces.obstacle is None
    assert sampler.decoders.traces.replays == 2 * 10


def test_a_model_that_branches_on_a_position_is_not_traced():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    sampler = sampler_of(tiny.causal(rope_parameters=rope, max_position_embeddings=16), ())
    assert_same_bits(sampler)
    assert "reads a tensor's value or size" in sampler.decoders.traces.obstacle


def test_a_trace_that_differs_from_a_plain_step_is_dropped():
    sampler = sampler_of(model := tiny.causal(), (2, 7))
    model.model.norm.register_forward_hook(lambda _, inputs, out: out * 1.001 if torch.jit.is_tracing() else out)
    assert_same_bits(sampler)
    assert "differed" in sampler.decoders.traces.obstacle


def test_tracing_can_be_disabled(monkeypatch):
    monkeypatch.setattr(fast_paths, "_disabled", {"traced_decoding"})
    sampler = sampler_of(tiny.causal())
    sampler.sample(list(enumerate(PROMPTS)), 3, SamplingSeed(0, 1))
    assert sampler.decoders.traces.replays == 0
