"""Packed passes through recurrent and convolutional layers, against plain transformers on one sequence at a time."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from rloom.models import recurrent
from rloom.models.causal import CausalLM, ForwardMode, choose_forward_mode, packing_obstacle
from rloom.models.packing import Row, pack, pack_sft_samples, pad
from rloom.models.recurrent import PackedRecurrence, accept_recurrence
from rloom.records import SftSample
from tests import families, oracles, tiny
from tests.rloom.models import test_classifier

CPU = torch.device("cpu")
KINDS = {"qwen3_5_text": "linear_attention", "lfm2": "conv"}
# Shorter than the convolution, and on both sides of a chunk. A completion of one token is an empty branch.
SHAPES = [(7, [5, 1, 2]), (1, [2, 6, 3]), (2, [1, 1]), (70, [33, 34, 67, 3]), (32, [4])]
LENGTHS = st.sampled_from([0, 1, 2, 3, 4, 31, 32, 33, 65])
ROWS = st.lists(st.tuples(LENGTHS, st.lists(LENGTHS, max_size=3)), min_size=1, max_size=3)


def packed(model, checkpointing=False):
    module = CausalLM(model, 0.7, checkpointing)
    assert choose_forward_mode(module, module, 140, CPU) is None
    return module


def rows_of(shapes):
    return [Row(g.prompt.token_ids, [c.token_ids for c in g.completions]) for g in tiny.random_groups(shapes)]


def assert_matches_plain(module, plain):
    rows = rows_of(SHAPES)
    actual = module(batch=pack(rows, CPU, module.last_layer))[0]
    expected = torch.cat([oracles.token_logprobs(plain, row.prompt, c, 0.7) for row in rows for c in row.completions])
    assert_same_values_and_gradients(actual, module.model, expected, plain)


def assert_same_values_and_gradients(actual, model, expected, plain):
    """Each parameter is also checked alone, since the decay's gradient is a tiny part of the whole."""
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)
    for values in (actual, expected):
        (values @ torch.linspace(-1, 2, len(values))).backward()
    assert oracles.relative_error(oracles.gradient(model), oracles.gradient(plain)) < 1e-5
    for ours, (name, theirs) in zip(model.parameters(), plain.named_parameters(), strict=True):
        if theirs.requires_grad and (".linear_attn." in name or ".conv." in name):
            assert oracles.relative_error(ours.grad, theirs.grad) < 1e-4, name


@pytest.mark.parametrize("checkpointing", [False, True], ids=["activations kept", "recomputed"])
@pytest.mark.parametrize("architecture", tiny.RECURRENT)
def test_logprobs_and_gradients_equal_plain_ones(architecture, checkpointing):
    assert_matches_plain(packed(tiny.causal(architecture), checkpointing), tiny.causal(architecture))


@pytest.mark.parametrize("architecture", KINDS)
def test_the_last_layer_may_be_recurrent(architecture):
    model = tiny.causal(architecture, layer_types=["full_attention", KINDS[architecture]])
    assert_matches_plain(packed(copy.deepcopy(model)), model)


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "qwen3_next", "lfm2"])
def test_adapters_on_the_recurrent_layers_get_plain_gradients(architecture):
    targets = r".*\.(in_proj\w*|out_proj|q_proj)"
    model = get_peft_model(
        tiny.causal(architecture), LoraConfig(target_modules=targets, init_lora_weights=False)
    ).eval()
    assert_matches_plain(packed(copy.deepcopy(model), checkpointing=True), model)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_checkpoint_with_a_vision_tower_takes_the_plain_step_in_packed_rows(sft_of, files, tmp_path, family):
    trainer, samples = sft_of(families.checkpoint(tmp_path, family), tokenizer_name_or_path=files.policy)
    assert trainer.module.mode is ForwardMode.PACKED
    oracles.assert_takes_the_plain_step(trainer, samples, AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("quantization", ["load_in_4bit", "load_in_8bit"])
def test_quantised_layers_are_packed_and_give_the_gradient_of_padded_batches(sft_of, tmp_path, quantization):
    folder = tiny.save(tmp_path, tiny.causal("qwen3_5_text"), tiny.word_tokenizer())
    module = sft_of(folder, use_peft=True, lora_target_modules="all-linear", **{quantization: True})[0].module
    assert module.mode is ForwardMode.PACKED
    rows, gradients = rows_of(SHAPES[:3]), []
    for mode, batch in ((ForwardMode.PACKED, pack(rows, CPU)), (ForwardMode.PADDED, pad(rows, CPU))):
        module.set_mode(mode)
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        gradients.append(oracles.flat(torch.autograd.grad(module(batch=batch)[0].sum(), trained)))
    assert oracles.relative_error(*gradients) < 1e-4


@pytest.mark.parametrize("architecture", KINDS)
def test_sft_samples_in_one_row_start_from_empty_states(architecture):
    module, plain = packed(tiny.causal(architecture)), tiny.causal(architecture)
    texts = [row.prompt for row in rows_of([(length, []) for length in (2, 40, 3, 2, 33, 5)])]
    batch = pack_sft_samples([SftSample(text, np.arange(len(text)) > 0) for text in texts], CPU, shares_row=True)
    expected = torch.cat([oracles.token_logprobs(plain, text[:1], text[1:], 0.7) for text in texts])
    assert_same_values_and_gradients(module(batch=batch)[0], module.model, expected, plain)


def with_vision_tower(folder):
    config = AutoConfig.from_pretrained(families.checkpoint(folder, "qwen3_5"), num_labels=1)
    return tiny.with_long_memory(AutoModelForSequenceClassification.from_config(config)).eval()


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "qwen3_next", "qwen3_5"])
def test_a_reward_models_scores_and_gradients_equal_plain_ones(architecture, tmp_path):
    plain = with_vision_tower(tmp_path) if architecture == "qwen3_5" else tiny.classifier(architecture)
    runner, rows = test_classifier.hosted(copy.deepcopy(plain)), test_classifier.UNEVEN
    assert runner.fallback_reason is None
    batch = runner.module.pack([[np.array(text, np.int32) for text in row] for row in rows], CPU)
    actual, expected = runner.module(batch=batch, device=CPU)[:, 0], test_classifier.one_by_one(plain, rows)
    assert_same_values_and_gradients(actual, runner.module.model, expected, plain)


@pytest.fixture(scope="module", params=KINDS)
def layer(request):
    """One recurrent layer."""
    model = tiny.causal(request.param)
    accept_recurrence(model)
    return getattr(model.base_model.layers[0], "linear_attn" if request.param == "qwen3_5_text" else "conv")


@settings(max_examples=30)
@given(ROWS.filter(lambda rows: any(prompt or any(branches) for prompt, branches in rows)))
def test_a_sequence_depends_on_its_prompt_and_on_no_other_token(layer, rows):
    """The gradient on all other tokens is exactly 0, and each output is that of the sequence alone."""
    sizes = [size for prompt, branches in rows for size in (prompt, *branches)]
    hidden = torch.randn(1, sum(sizes), 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    output, runs = layer(hidden, recurrence=PackedRecurrence(rows, CPU)), iter(torch.arange(sum(sizes)).split(sizes))
    for _, branches in rows:
        prompt = next(runs)
        for tokens in filter(len, [prompt, *(torch.cat([prompt, next(runs)]) for _ in branches)]):
            ours, alone = output[:, tokens], layer(hidden[:, tokens])
            assert oracles.relative_error(ours.detach(), alone.detach()) < 1e-5
            [actual], [expected] = (
                torch.autograd.grad(x.sin().sum(), hidden, retain_graph=True) for x in (ours, alone)
            )
            assert oracles.relative_error(actual, expected) < 1e-4
            assert not actual.index_fill(1, tokens, 0).any()


def test_every_pass_calls_the_same_modules_and_reaches_the_parameters_in_the_same_order():
    """ZeRO's collectives follow both orders, and ranks have different rows."""
    module, events, seen = packed(tiny.causal("qwen3_5_text")), [], []
    for name, part in module.named_modules():
        part.register_forward_pre_hook(lambda *_, name=name: events.append(name))
    for name, parameter in module.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: events.append(name))
    for shapes in (SHAPES, [(1, [1])], [(1, [2])], [(40, [1, 1])]):
        module(batch=pack(rows_of(shapes), CPU, module.last_layer))[0].sum().backward()
        seen.append(events.copy())
        events.clear()
    assert seen == [seen[0]] * 4
    assert {name for name, _ in module.named_parameters()} <= set(seen[0])


def as_one_sequence(rows):
    return [(prompt + sum(branches), []) for prompt, branches in rows]


def as_separate_sequences(rows):
    return [(0, [prompt, *branches]) for prompt, branches in rows]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mistake", [as_one_sequence, as_separate_sequences], ids=["leaked", "lost"])
@pytest.mark.parametrize("part", ["_Layout", "_Windows"], ids=["the delta rule's state", "the convolution's"])
def test_the_start_up_trial_catches_a_wrong_state_that_the_output_hides(part, mistake, dtype, monkeypatch):
    def reasons():
        models = [build("qwen3_5_text").to(dtype) for build in (tiny.causal, tiny.classifier)]
        for model in models:
            model.model.layers[0].linear_attn.out_proj.weight.data *= 1e-4
        module = CausalLM(models[0], 1.0)
        return [choose_forward_mode(module, module, 40, CPU), test_classifier.hosted(models[1]).fallback_reason]

    assert reasons() == [None, None]
    right = getattr(recurrent, part)
    monkeypatch.setattr(recurrent, part, lambda rows, *others: right(mistake(rows), *others))
    assert all("recurrent layers" in reason for reason in reasons())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_layer_that_is_not_given_the_models_arguments_is_not_packed_however_little_it_leaks(dtype):
    """So it is with LFM2 in transformers 5.19."""
    model = tiny.causal("lfm2").to(dtype)
    layer = model.model.layers[0].conv
    layer.conv.weight.data[..., :-1] *= 1e-3  # the taps on earlier tokens
    layer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {"hidden_states": kwargs["hidden_states"]}), with_kwargs=True
    )
    module = CausalLM(model, 1.0)
    reason = choose_forward_mode(module, module, 40, CPU)
    assert module.mode is ForwardMode.PADDED
    assert "this release of transformers" in reason


def test_a_recurrent_layer_of_an_unknown_class_is_not_packed():
    model = tiny.causal("qwen3_5_text")
    layer = model.model.layers[0].linear_attn
    layer.__class__ = type("Qwen3_5GatedDeltaNet", (type(layer),), {})
    assert packing_obstacle(model, 40) == "it has linear_attention layers"


def test_a_packed_pass_without_a_recurrence_fails_rather_than_leaks():
    module, batch = packed(tiny.causal("lfm2")), pack(rows_of(SHAPES), CPU)
    del batch.inputs["recurrence"]
    with pytest.raises(AssertionError, match="needs a `recurrence`"):
        module(batch=batch)
