from hypothesis import given
from hypothesis import strategies as st

from rloom.engine.microbatches import Footprint, plan, runs_within, target_tokens

items = st.lists(st.builds(Footprint, st.integers(1, 60), st.integers(1, 4)), max_size=40)


@given(items, st.integers(1, 200), st.integers(1, 5), st.booleans())
def test_every_item_is_dealt_once_within_the_budget_and_ranks_stay_in_step(items, budget, ranks, padded):
    dealt = plan(items, budget, ranks, padded)
    batches = [batch for own in dealt for batch in own]
    assert len(dealt) == ranks
    assert len({len(own) for own in dealt}) == 1
    assert dealt[0]
    assert sorted(index for batch in batches for index in batch) == list(range(len(items)))
    for batch in (batch for batch in batches if len(batch) > 1):
        widest = max(items[index].width for index in batch)
        assert sum((widest if padded else items[i].width) * items[i].lines for i in batch) <= budget


def test_ranks_get_like_loads():
    widths = [90, 10, 50, 50, 30, 70]
    dealt = plan([Footprint(width) for width in widths], 1000, 3, padded=False)
    assert [sum(widths[index] for index in batch) for [batch] in dealt] == [100, 100, 100]


def test_runs_keep_the_order_and_isolate_what_is_too_large():
    assert runs_within([2, 3, 9, 1, 4, 1], 5) == [[0, 1], [2], [3, 4], [5]]


def test_a_cpu_fills_a_pass_less_than_a_gpu_and_neither_beyond_the_budget():
    assert [target_tokens(4096, "cuda"), target_tokens(4096, "cpu"), target_tokens(100, "cpu")] == [4096, 1280, 100]
