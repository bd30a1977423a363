import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForSequenceClassification

from rloom.config.schema import FrozenRole
from rloom.engine.engine import Engine
from rloom.engine.ranks import Ranks
from rloom.models import tiles
from rloom.models.classifier import Classifier, ClassifierRunner
from rloom.models.packing import pack_texts
from rloom.records import RewardInput
from tests import oracles, tiny

# Few distinct tokens, so that texts often share more than their prompt, contain each other or are equal.
TOKENS = st.lists(st.integers(1, 4), max_size=8)
ROWS = st.lists(
    st.tuples(TOKENS, st.lists(TOKENS, min_size=1, max_size=4)).map(lambda r: [r[0] + end or [3] for end in r[1]]),
    min_size=1,
    max_size=4,
)
UNEVEN = [[[1, 5, 6, 7, 2], [1, 5, 6], [1, 5, 6, 9, 9, 8, 2]], [[4, 2], [5, 6, 2]], [[1, 8, 2, 7, 2], [1, 8, 2]]]


def hosted(model, budget=4096, longest=40):
    module = Classifier(model)
    return ClassifierRunner(module, Engine(module, FrozenRole(zero_stage=0), "float32", Ranks.alone()), budget, longest)


def inputs(rows):
    return [[RewardInput(np.array(text, np.int32)) for text in row] for row in rows]


def one_by_one(model, rows):
    return torch.cat([model(input_ids=torch.tensor([text])).logits[0] for row in rows for text in row])


@pytest.fixture(scope="module")
def plain():
    return tiny.classifier("llama")


@given(ROWS)
def test_a_packed_row_holds_each_text_and_its_shared_start_once(rows):
    batch = pack_texts([[np.array(text, np.int32) for text in row] for row in rows], torch.device("cpu"), 2)
    ids, positions = (batch.inputs[name][0].tolist() for name in ("input_ids", "position_ids"))
    texts = [text for row in rows for text in row]
    assert [(ids[end], positions[end]) for end in batch.ends] == [(text[-1], len(text) - 1) for text in texts]
    shared = [sum(len({tuple(t[:n]) for t in row}) == 1 for n in range(1, min(map(len, row)) + 1)) for row in rows]
    assert len(ids) == sum(map(len, texts)) - sum(n * (len(row) - 1) for n, row in zip(shared, rows, strict=True))


@pytest.mark.slow
@given(ROWS, st.integers(1, 60))
def test_any_rows_at_any_budget_score_as_their_texts_do_alone(plain, rows, budget):
    model = hosted(tiny.classifier("llama"), budget)
    assert model.module.packs
    np.testing.assert_allclose(model.scores(inputs(rows)), one_by_one(plain, rows).detach(), atol=2e-5)
    work = model.plan(inputs(rows))
    run = [at for batch in work.microbatches for piece in batch for at in piece]
    assert len(run) == len(set(run)) == sum(len(set(map(tuple, row))) for row in rows)


@pytest.mark.parametrize("short", [1, 32], ids=["prompts merged in", "prompts repeated"])
@pytest.mark.parametrize(
    ("architecture", "packs"),
    [
        *((name, True) for name in ("llama", "qwen2", "gpt2", "gpt_neox", "mixtral", "mistral")),
        ("nemotron", False),
        ("bloom", False),
    ],
)
def test_scores_and_gradients_equal_plain_ones(architecture, packs, short, monkeypatch):
    monkeypatch.setattr(tiles, "_CPU_SIZES", tiles._CPU_SIZES._replace(short=short))
    ours, theirs = hosted(tiny.classifier(architecture)), tiny.classifier(architecture)
    assert ours.module.packs == packs == (ours.fallback_reason is None)
    work, expected = ours.plan(inputs(UNEVEN)), one_by_one(theirs, UNEVEN)
    [(numbers, scores)] = [ours.forward(work, batch) for batch in work.microbatches]
    torch.testing.assert_close(scores.float(), expected[numbers], atol=2e-5, rtol=0)
    scores.sin().sum().backward()
    expected.sin().sum().backward()
    assert oracles.relative_error(oracles.gradient(ours.module.model), oracles.gradient(theirs)) < 1e-4


def test_the_last_feed_forward_runs_only_where_a_text_or_a_shared_start_ends():
    model, widths = hosted(tiny.classifier("llama")), []
    for layer in model.module.pretrained.base_model.layers:
        layer.mlp.up_proj.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    model.scores(inputs([[[1, 5, 6, 7, 2], [1, 5, 6, 9, 9, 8, 2]]]))
    assert widths == [3 + 2 + 4, 3]


def test_a_model_that_ignores_position_ids_is_not_packed_even_if_its_head_is_zero():
    model = tiny.classifier("gpt2")
    model.score.weight.data.zero_()
    model.transformer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    assert "hidden states differ" in hosted(model).fallback_reason


def test_a_model_that_pools_in_its_own_way_is_not_packed():
    model = tiny.classifier("llama")
    model.register_forward_hook(lambda _, args, output: type(output)(logits=output.logits.tanh()))
    assert "scores differ" in hosted(model).fallback_reason


@pytest.mark.parametrize("architecture", ["llama", "nemotron"])
@pytest.mark.parametrize("pad_id", [None, tiny.EOS])
def test_a_short_text_scores_the_same_beside_a_long_one_and_is_read_at_its_last_token(architecture, pad_id):
    short, long = [1, 5, 2, 6, 2], [1, *range(3, 25), 2, *range(3, 25), 7, 8, 9, 2]
    model = hosted(tiny.classifier(architecture, pad_token_id=pad_id), longest=50)
    plain = tiny.classifier(architecture, pad_token_id=pad_id)
    plain.config.pad_token_id = None  # so that transformers reads the last position
    expected = one_by_one(plain, [[short, long]]).detach()
    np.testing.assert_allclose(model.scores(inputs([[short], [long]])), expected, atol=1e-5)
    assert model.module.config.pad_token_id == pad_id


@pytest.mark.parametrize(
    ("architecture", "part", "changes", "spared"),
    [
        ("bert", "intermediate.dense", {}, True),
        ("distilbert", "ffn.lin1", {}, True),
        ("modernbert", "mlp.Wi", {"classifier_pooling": "cls"}, True),
        ("modernbert", "mlp.Wi", {"classifier_pooling": "mean"}, False),
    ],
)
def test_an_encoders_last_feed_forward_runs_only_at_the_position_that_it_classifies_by(
    architecture, part, changes, spared, monkeypatch
):
    monkeypatch.setitem(tiny.ARCHITECTURES, architecture, tiny.ARCHITECTURES["bert"] | {"hidden_dim": 64})
    ours, theirs = (tiny.classifier(architecture, pad_token_id=0, **changes) for _ in range(2))
    model, widths, rows = hosted(ours), [], [[[1, 5, 6, 7, 2], [1, 5, 6, 9, 9, 8, 2]]]
    for layer in [module for name, module in ours.named_modules() if name.endswith(part)]:
        layer.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    work = model.plan(inputs(rows))
    (_, scores), expected = model.forward(work, *work.microbatches), one_by_one(theirs, rows)
    assert widths == [7, 1 if spared else 7]
    torch.testing.assert_close(scores.float(), expected, atol=2e-5, rtol=0)
    (scores.sin().sum() + expected.sin().sum()).backward()
    assert oracles.relative_error(oracles.gradient(ours), oracles.gradient(theirs)) < 1e-4


@pytest.mark.parametrize(
    "architecture", ["canine", "convbert", "fnet", "funnel", "mobilebert", "nystromformer", "yoso"]
)
@torch.no_grad()
def test_an_encoder_that_reads_its_padding_scores_each_text_as_it_does_alone(architecture):
    shape = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 32}
    shape = (
        {"d_model": 32, "n_head": 4, "d_head": 8, "d_inner": 32, "block_sizes": [1, 2]}
        if architecture == "funnel"
        else shape
    )
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, vocab_size=16, num_labels=1, **shape)
    plain = AutoModelForSequenceClassification.from_config(config).eval()
    for weight in plain.parameters():
        weight += 0.1 * torch.randn_like(weight)
    rows = [[[*text, 3, 4, 5, 6] for text in row] for row in UNEVEN]
    runner, expected = hosted(copy.deepcopy(plain)), one_by_one(plain, rows)
    np.testing.assert_allclose(runner.scores(inputs(rows)), expected, atol=1e-6)
    padded = runner.module(batch=[text for row in inputs(rows) for text in row], device=torch.device("cpu"))
    assert (padded[:, 0] - expected).abs().max() > 1e-5
