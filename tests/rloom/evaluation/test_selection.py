import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rloom.config.inference import SampleConfig
from rloom.evaluation.items import Item
from rloom.evaluation.selection import GOLD, best_of_n, select
from rloom.records import Completion, Example

CANDIDATES = {"fair": 1.0, " \n": 9.0, "best": 3.0, "also best": 3.0, "unscored": math.nan, "poor": -1.0}


def lines(candidates=CANDIDATES, **settings):
    texts, scores = zip(*(candidates.items() if isinstance(candidates, dict) else candidates), strict=True)
    item = Item(Example("row", "q", number=7), gold_answers={GOLD: "best"})
    return select(
        item, list(map(Completion.given, texts)), scores, SampleConfig(reward_funcs=["a:b"], **settings)
    ).lines


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, ["best"]),
        ({"keep_top": 3}, ["best", "also best", "fair"]),
        ({"keep_top": 99}, ["best", "also best", "fair", "poor"]),
        ({"min_reward": 1}, ["best", "also best", "fair"]),
        ({"min_reward": 0, "keep_top": 2}, ["best", "also best"]),
        ({"min_reward": 4}, []),
    ],
)
def test_the_best_are_kept_and_never_a_blank_or_an_unscored_one(settings, kept):
    rows = lines(**settings)["results.jsonl"]
    assert [(row["prompt"], row["completion"], row["reward"]) for row in rows] == [
        ("q", t, CANDIDATES[t]) for t in kept
    ]


def test_a_text_is_kept_once():
    assert [row["completion"] for row in lines([("a", 2), ("a", 2), ("b", 1)], keep_top=2)["results.jsonl"]] == [
        "a",
        "b",
    ]


def test_a_pair_needs_a_worse_candidate():
    [pair] = lines(write_pairs=True)["pairs.jsonl"]
    assert (pair["chosen"], pair["rejected"]) == ("best", "poor")
    for candidates in ({"a": 1, "b": 1}, {"a": 1, "": 2}, [("a", 1), ("a", 0.999)]):
        assert lines(candidates, write_pairs=True)["pairs.jsonl"] == []


def test_the_gold_answer_stands_against_each_other_candidate():
    rows = lines(write_apo=True)["apo.jsonl"]
    assert [(r["chosen"], r["rejected"], r["type"]) for r in rows] == [
        ("best", t, "apo") for t in CANDIDATES if t != "best"
    ]


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=5), st.integers(0, 2))
def test_the_curve_is_the_mean_best_of_every_subset(scores, blanks):
    candidates = scores + [-math.inf] * blanks
    subsets = (itertools.combinations(candidates, n) for n in range(1, len(candidates) + 1))
    expected = [np.mean([best for best in map(max, own) if best > -math.inf]) for own in subsets]
    np.testing.assert_allclose(best_of_n(sorted(scores, reverse=True), len(candidates)), expected, atol=1e-12)
