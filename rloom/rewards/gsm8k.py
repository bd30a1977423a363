"""An answer checker for arithmetic word problems: `reward_funcs: [rloom.rewards.gsm8k:gsm8k_reward]`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rloom.records import Content
from rloom.rewards.answers import final_statement, gold_answers, has_words, replies
from rloom.rewards.quantities import Quantity, quantity_in


def final_number(reply: str) -> Quantity | None:
    """Return the number that a reply gives as its final answer. None if it gives none, or offers several."""
    return quantity_in(final_statement(reply))


def gsm8k_reward(
    completions: Sequence[Content],
    answer: Sequence[Any],
    completions_with_special_tokens: Sequence[str] | None = None,
    **_: Any,
) -> list[float | None]:
    """1 if the completion's final answer has the value of the `answer` column, else 0. None if that is no number."""
    rewards = []
    for reply, gold in zip(replies(completions, completions_with_special_tokens), answer, strict=True):
        expected, given = list(filter(None, map(gold_number, gold_answers(gold)))), final_number(reply)
        rewards.append(float(given is not None and any(map(given.matches, expected))) if expected else None)
    return rewards


def gold_number(gold: str) -> Quantity | None:
    """Return the number of a gold answer, which may be a whole solution."""
    statement = final_statement(gold)
    # A gold without words is an answer as it stands, so "(1, 2)" is two numbers and no sentence that ends in 2.
    return quantity_in(statement if statement.marked or has_words(statement.text) else replace(statement, marked=True))
