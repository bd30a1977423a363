"""The chunked forms of the head's extra columns, against autograd on whole logits."""

import pytest
import torch

from rloom.models import head, head_columns
from rloom.models.head import ChunkedHead, LogitRule, pick
from rloom.models.head_columns import LogitStatistics, LumpedColumns, TopKColumns, lumped_logprobs
from tests import oracles

TOKENS, VOCABULARY = 7, 23


@pytest.mark.parametrize("cap", [None, 3.0])
@pytest.mark.parametrize("kind", ["4 ids", "all ids", "top k", "statistics"])
def test_chunks_give_the_values_and_gradients_of_whole_logits(monkeypatch, kind, cap):
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 16 * 5 * TOKENS)
    monkeypatch.setattr(head_columns, "LOGITS_PER_CHUNK", 3 * VOCABULARY)
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(8, VOCABULARY), (4 * torch.randn(TOKENS, 8)).requires_grad_()
    scaled = 0.9 * layer(hidden)
    logits = (scaled if cap is None else cap * torch.tanh(scaled / cap)) / 0.7
    targets = torch.cat([logits[:3].argmax(dim=1), torch.randint(VOCABULARY, (TOKENS - 3,))])
    ids = torch.rand(TOKENS, VOCABULARY).argsort(dim=1)
    kinds = {"4 ids": LumpedColumns(ids[:, :4]), "all ids": LumpedColumns(ids), "top k": TopKColumns(4, 20)}
    columns = kinds.get(kind, LogitStatistics())

    logprobs, entropies = pick(logits, targets, True, True)
    expected = torch.column_stack([logprobs, columns.of_logits(logits, targets), entropies]).clamp(min=-30)
    with torch.set_grad_enabled(kind != "top k"):
        outputs = ChunkedHead(layer, LogitRule(0.7, 0.9, cap, True))(hidden, targets, entropy=True, columns=columns)
    actual = torch.column_stack(outputs).clamp(min=-30)
    if kind == "statistics" and cap:
        assert actual[:, 2].isnan().all()
        actual, expected = actual[:, [0, 1, 3]], expected[:, [0, 1, 3]]
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)
    if kind != "top k":
        upstream, inputs = torch.randn_like(expected), [hidden, *layer.parameters()]
        ours, plain = (oracles.flat(torch.autograd.grad(table, inputs, upstream)) for table in (actual, expected))
        assert oracles.relative_error(ours, plain) < 1e-5


def test_a_rest_far_below_rounding_keeps_its_value():
    logprobs = lumped_logprobs(torch.tensor([[0.0, -25.0, -25.0]]), torch.tensor([[0]]))
    assert logprobs[0, 1].item() == pytest.approx(-25 + torch.tensor(2.0).log().item())
