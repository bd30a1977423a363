import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rloom.models import causal, head, tiles
from rloom.models.causal import ForwardMode
from rloom.models.packing import Row, pack
from rloom.records import every_sample
from tests import families, oracles, tiny
from tests.rloom.models.hosted import hosted

SHAPES = [(7, [5, 1, 9]), (1, [2, 6, 3]), (4, [1, 1, 1])]
LONGER_SHAPES = [(40, [22, 1, 9]), (1, [2, 9])]
ROUTES = {
    **dict.fromkeys(
        ("llama", "qwen2", "gpt2", "gpt_neox", "cohere", "mixtral", "mistral", "gemma2"), ForwardMode.PACKED
    ),
    **dict.fromkeys(("bloom", "mamba", "nemotron"), ForwardMode.PADDED),
}


def assert_matches_plain(model, plain, temperature):
    """Token by token, and with another weight on each token's gradient."""
    groups = tiny.random_groups(SHAPES)
    [microbatch] = model.microbatches(groups, every_sample(groups))
    output = model.forward(microbatch)
    samples = [(group.prompt.token_ids, completion.token_ids) for group in groups for completion in group.completions]
    assert output.mask.sum(dim=1).tolist() == [len(completion) for _, completion in samples]
    assert not output.logprobs[~output.mask].any()
    actual = output.logprobs[output.mask]
    expected = torch.cat([oracles.token_logprobs(plain, *sample, temperature) for sample in samples]).double()
    weights = torch.linspace(-1, 2, len(expected), dtype=torch.float64)
    (actual @ weights).backward()
    (expected @ weights).backward()

    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)
    assert oracles.relative_error(oracles.gradient(model.model.pretrained), oracles.gradient(plain)) < 1e-5


@pytest.mark.parametrize("short", [1, 32], ids=["prompts merged in", "prompts repeated"])
@pytest.mark.parametrize("architecture", ROUTES)
def test_logprobs_and_gradients_equal_plain_ones(architecture, short, monkeypatch):
    monkeypatch.setattr(tiles, "_CPU_SIZES", tiles._CPU_SIZES._replace(short=short))
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 4 * tiny.VOCABULARY)
    model = hosted(tiny.causal(architecture), temperature=0.7)
    assert model.model.mode is ROUTES[architecture]
    assert_matches_plain(model, tiny.causal(architecture), 0.7)


@pytest.mark.parametrize("family", families.CURRENT)
def test_bfloat16_rounds_a_packed_pass_about_as_much_as_a_plain_one(family):
    rows = [Row(g.prompt.token_ids, [c.token_ids for c in g.completions]) for g in tiny.random_groups(LONGER_SHAPES)]
    runner = hosted(families.eager(family).bfloat16(), longest=64)
    assert runner.fallback_reason is None

    def with_gradient(logprobs, model):
        logprobs.sin().sum().backward()
        return logprobs.detach(), oracles.gradient(model)

    def plain(model):
        logprobs = [oracles.token_logprobs(model, row.prompt, c) for row in rows for c in row.completions]
        return with_gradient(torch.cat(logprobs), model)

    batch = pack(rows, torch.device("cpu"), runner.model.last_layer)
    ours = with_gradient(runner.model(batch=batch)[0], runner.model.pretrained)
    theirs, exact = plain(families.eager(family).bfloat16()), plain(families.eager(family).bfloat16().float())
    for packed, rounded, expected in zip(ours, theirs, exact, strict=True):
        assert oracles.relative_error(packed, expected) < 2 * oracles.relative_error(rounded, expected)


def test_the_start_up_trial_catches_what_the_config_does_not_tell(monkeypatch):
    monkeypatch.setattr(causal, "packing_obstacle", lambda *_: None)
    model = hosted(tiny.causal("mamba"))
    assert "not all of its" in model.fallback_reason
    assert_matches_plain(model, tiny.causal("mamba"), 1.0)


def test_a_model_that_ignores_position_ids_is_not_packed():
    def build():
        model = tiny.causal("gpt2")
        model.transformer.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
        )
        return model

    model = hosted(build())
    assert "packed log-probs differ" in model.fallback_reason
    assert_matches_plain(model, build(), 1.0)


def test_a_model_that_reworks_its_logits_in_an_unknown_way_keeps_its_own():
    def build():
        model = tiny.causal()
        model.lm_head.register_forward_hook(lambda _, inputs, logits: logits * 0.9)
        return model

    model = hosted(build())
    assert model.model.mode is ForwardMode.PLAIN
    assert_matches_plain(model, build(), 1.0)


def test_an_output_layer_with_a_bias_gets_its_gradient():
    def build():
        model = tiny.causal()
        model.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, tiny.VOCABULARY))
        return model

    assert_matches_plain(hosted(build(), temperature=1.3), build(), 1.3)


def test_entropy_is_that_of_the_tempered_distribution():
    groups, plain = tiny.random_groups([(3, [1, 1])]), tiny.causal()
    logits = plain(torch.tensor(groups[0].prompt.token_ids)[None].long()).logits[0, -1] / 0.5
    model = hosted(tiny.causal(), temperature=0.5)
    measured = model.forward(*model.microbatches(groups, every_sample(groups)), entropy=True)
    np.testing.assert_allclose(measured.entropy, torch.distributions.Categorical(logits=logits).entropy().item(), 1e-5)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_no_tensor_grows_with_tokens_squared_or_with_tokens_times_vocabulary(monkeypatch):
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 16 * 16 * 2000)
    model = hosted(tiny.causal(vocab_size=2000))
    groups = tiny.random_groups([(10, [25] * 32)] * 2)
    batch = pack([Row(g.prompt.token_ids, [c.token_ids for c in g.completions]) for g in groups], torch.device("cpu"))
    with LargestTensor() as largest:
        model.engine(batch=batch)[0].sum().backward()
    tokens = 2 * (10 + 24 * 32)
    assert largest.elements <= tokens * 64  # the width of the feed-forward layer


def test_a_packed_pass_reads_each_prompt_once():
    model, seen = hosted(tiny.causal()), []
    model.model.backbone.embed_tokens.register_forward_hook(lambda _, inputs, out: seen.append(inputs[0].numel()))
    groups = tiny.random_groups([(20, [3, 4, 5, 6])])
    model.logprobs(groups)
    assert seen == [20 + 2 + 3 + 4 + 5]


def test_the_last_feed_forward_runs_only_where_a_token_is_predicted():
    model, widths = hosted(tiny.causal()), []
    for layer in model.model.backbone.layers:
        layer.mlp.up_proj.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    groups = tiny.random_groups([(20, [3, 4])])
    model.logprobs(groups)
    assert widths == [20 + 2 + 3, 1 + 2 + 3]


def test_a_model_that_reads_its_last_layer_at_other_positions_too_computes_all_of_them():
    def build():
        model = tiny.causal()
        model.model.norm.register_forward_pre_hook(lambda _, args: args[0] + 0 * args[0].roll(1, dims=1))
        return model

    model = hosted(build())
    assert (model.fallback_reason, model.model.last_layer) == (None, None)
    assert_matches_plain(model, build(), 1.0)


@pytest.mark.parametrize("kept", [2**25, 16 * 7 * 50, 16], ids=["one chunk", "all chunks kept", "most computed again"])
@pytest.mark.parametrize("rule", [head.LogitRule(0.7), head.LogitRule(1.3, 0.5, 3.0)])
def test_the_running_softmax_equals_a_whole_one_in_double_precision(rule, kept, monkeypatch):
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", kept)
    torch.manual_seed(0)
    layer, hidden, targets = torch.nn.Linear(8, 130), (9 * torch.randn(7, 8)).requires_grad_(), torch.arange(7) * 21 + 3
    layer.bias.data[:3] = -torch.inf
    layer.bias.data -= 100 * (rule.cap is None)  # as GPT-2's logits are
    inputs, upstream = (hidden, layer.weight, layer.bias), torch.randn(7)
    actual = head.ChunkedHead(layer, rule)(hidden, targets, entropy=True)

    logits = rule.scale * torch.nn.functional.linear(*(x.double() for x in inputs))
    logits = (logits if rule.cap is None else rule.cap * (logits / rule.cap).tanh()) / rule.temperature
    whole = torch.distributions.Categorical(logits=logits)
    expected = whole.log_prob(targets), whole.entropy()
    torch.testing.assert_close(actual, tuple(x.float() for x in expected), atol=3e-5, rtol=0)
    ours, theirs = (oracles.flat(torch.autograd.grad((x[0] * upstream).sum(), inputs)) for x in (actual, expected))
    assert oracles.relative_error(ours, theirs) < 1e-5
