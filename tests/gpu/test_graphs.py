"""CUDA graphs, with a trace in the place of a capture: Python runs only when a step is recorded, as on a GPU."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.fx.experimental.proxy_tensor import make_fx

from rloom.records import Prompt, SamplingSeed
from rloom.rollout.graphs import CudaGraphRunner, graphs_for
from rloom.rollout.linear_layers import DecodingLinears
from tests import tiny
from tests.gpu.test_gpu_path import Recorder
from tests.rloom.models.hosted import hosted
from tests.rloom.rollout.test_sampler import PROMPTS, sampler_of, tokens_of

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
SHARE = list(enumerate(PROMPTS * 2))


class TracingRunner(CudaGraphRunner):
    memory = 2**30

    def _memory(self):
        return self.memory

    def _warm_up(self, step):
        return step()

    def _record(self, step):
        return make_fx(lambda: step())()


def with_lora(architecture="llama", **settings):
    """The same values each time: building the base seeds torch."""
    lora = LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False, **settings)
    return get_peft_model(tiny.causal(architecture), lora).eval()


def twins(model=None, runner=TracingRunner):
    """A sampler as on a CPU and one as on a GPU, of the same weights."""
    plain = sampler_of(model or tiny.causal(num_hidden_layers=1), (2, 7), **{"rollout.max_batch_size": 8})
    graphed = type(plain)(plain._model, tiny.word_tokenizer(), plain._config, (2, 7), CPU)
    graphed.decoders.static_shapes, graphed.tokens_between_checks, graphed.decoders.graphs = True, 8, runner(CPU)
    return plain, graphed


def assert_sample_alike(plain, graphed, step=1, share=SHARE, samples=4, tolerance=1e-5):
    expected, actual = (own.sample(share, samples, SamplingSeed(0, step)) for own in (plain, graphed))
    assert tokens_of(actual) == tokens_of(expected)
    ours, theirs = ([c.sampler_logprobs for g in groups for c in g.completions] for groups in (actual, expected))
    np.testing.assert_allclose(np.concatenate(ours), np.concatenate(theirs), atol=tolerance)


@torch.no_grad()
def train(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.05 * torch.randn_like(parameter))


@pytest.mark.parametrize("lora", [False, True])
def test_graphs_are_captured_once_a_shape_and_follow_the_weights_through_later_rollouts(lora):
    model = with_lora() if lora else tiny.causal(num_hidden_layers=1)
    plain, graphed = twins(model)
    for step in range(1, 5):
        assert_sample_alike(plain, graphed, step, SHARE[step % 2 :])
        train(model)
        if step == 1:  # while the cache grew
            dropped = graphed.graphs.captures - len(graphed.graphs._graphs)
    assert graphed.graphs.obstacle is None
    assert graphed.graphs.captures - dropped == len(graphed.graphs._graphs)
    assert graphed.graphs.replays > 15 * graphed.graphs.captures


def test_a_rollout_that_the_kept_cache_cannot_hold_gets_another():
    plain, graphed = twins(tiny.causal(num_hidden_layers=1, max_position_embeddings=512))
    long = [(0, Prompt(0, "", np.arange(300, dtype=np.int32) % 20))]
    for share, samples in ((SHARE[:1], 4), (SHARE[:2], 4), (long, 4), (SHARE[:1], 1)):
        assert_sample_alike(plain, graphed, share=share, samples=samples)
    assert graphed.graphs.obstacle is None


def test_a_rollouts_shapes_do_not_depend_on_the_rollouts_before_it():
    class Noting(TracingRunner):
        def run(self, step, shapes):
            seen.append(shapes)
            return step()

    def shapes_after(*earlier):
        _, graphed = twins(tiny.causal(num_hidden_layers=1, max_position_embeddings=512), Noting)
        for share in (*earlier, SHARE[:1]):
            seen.clear()
            graphed.sample(share, 4, SamplingSeed(0, 1))
        return list(seen)

    seen = []
    assert shapes_after() == shapes_after([*SHARE, (9, Prompt(9, "", np.ones(300, np.int32)))]) != []


def test_a_large_cache_is_freed_after_its_rollout_and_its_graphs_with_it():
    plain, graphed = twins()
    graphed.graphs.memory = 1000
    assert_sample_alike(plain, graphed, share=SHARE[:1])
    assert graphed.graphs.replays
    assert (graphed.decoders._kept, graphed.graphs._graphs) == (None, {})


def test_weights_that_have_moved_are_captured_anew():
    plain, graphed = twins()
    assert_sample_alike(plain, graphed, share=SHARE[:1])
    captures, weight = graphed.graphs.captures, graphed._model.backbone.norm.weight
    weight.data = weight.data * 2
    assert_sample_alike(plain, graphed, share=SHARE[:1])
    assert graphed.graphs.captures > captures


def test_a_graph_that_has_gone_stale_unseen_fails_the_next_rollouts_trial(caplog):
    plain, graphed = twins()
    assert_sample_alike(plain, graphed, share=SHARE[:1])
    graphed._model.backbone.layers[0].self_attn.scaling *= 5
    assert_sample_alike(plain, graphed, share=SHARE[:1])
    assert "without CUDA graphs, because a replayed step differed" in caplog.text


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (None, "a replayed step differed"),
        (RuntimeError("called a synchronizing CUDA operation"), "the model waits for the GPU"),
        (TypeError("no such argument"), "capture failed: no such argument"),
    ],
)
def test_graphs_that_fail_their_trial_cost_no_token(error, reason):
    class Faulty(TracingRunner):
        def _record(self, step):
            if error:
                raise error
            first = step()
            return lambda: first

    plain, graphed = twins(runner=Faulty)
    assert_sample_alike(plain, graphed)
    assert reason in graphed.graphs.obstacle
    assert graphed.decoders._kept is None


def test_graphs_are_on_by_default_on_a_gpu_and_only_a_stated_wish_is_warned_about(caplog):
    dense, experts = (hosted(tiny.causal(architecture)).model for architecture in ("llama", "mixtral"))
    assert graphs_for(dense, GPU, sampler_of(tiny.causal())._config.rollout.cuda_graphs).obstacle is None
    assert graphs_for(dense, GPU, False) is graphs_for(dense, CPU, None) is None
    assert "mixture of experts" in graphs_for(experts, GPU, None).obstacle
    assert "no effect" not in caplog.text
    assert graphs_for(dense, CPU, True) is None
    assert "no effect, because the policy is not on a GPU" in caplog.text


@pytest.mark.parametrize(
    ("architecture", "settings", "saved"),
    [
        ("llama", {}, 2 * 14),
        ("llama", {"use_rslora": True}, 2 * 14),
        ("gpt2", {"fan_in_fan_out": True}, 2 * 8),
        ("llama", {"use_dora": True}, 0),
    ],
)
@torch.no_grad()
def test_lora_decodes_with_two_kernels_fewer_a_layer_and_the_same_result(architecture, settings, saved):
    model, ids = with_lora(architecture, **settings), torch.tensor([[3], [9]])
    with Recorder() as usual:
        expected = model(ids).logits
    with DecodingLinears(model, 2).in_use(), Recorder() as short:
        actual = model(ids).logits
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    kernels = ("mm", "addmm", "addmm_", "mul", "add")
    assert usual.count(*kernels) - short.count(*kernels) == saved
