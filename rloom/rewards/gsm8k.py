"""An answer checker for arithmetic word problems: `reward_funcs: [rloom.rewards.gsm8k:gsm8k_reward]`."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from rloom.records import Content

# A minus sign counts unless it follows a digit or a letter, where it is a subtraction or a hyphen.
_NUMBER = r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"
_MARKS = (r"####", r"\\boxed\{", r"(?m:^A:)", r"(?i:answer(?: is)?:?)")
_PATTERNS = [re.compile(rf"{mark}[\s*$\\]{{0,8}}({_NUMBER})") for mark in _MARKS] + [re.compile(f"({_NUMBER})")]


def final_number(text: str) -> Decimal | None:
    """Return the last number after the strongest mark that the text uses, however much text follows.

    Without a mark, return its last number.
    """
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",")
    for pattern in _PATTERNS:
        if numbers := pattern.findall(text):
            return Decimal(numbers[-1].replace(",", "").replace("$", ""))
    return None


def gsm8k_reward(completions: Sequence[Content], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if the completion's final number is that of the `answer` column, else 0. None if that holds no number."""
    rewards = []
    for completion, gold in zip(completions, answer, strict=True):
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        expected = final_number(str(gold))
        rewards.append(None if expected is None else float(final_number(text) == expected))
    return rewards
