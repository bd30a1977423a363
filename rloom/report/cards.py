"""Prompts and answers on a page: how many, and how much of each."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from rloom.report.page import Card
from rloom.report.run import Log, evenly, listed, mapping

MOST_CARDS = 400
_MOST_CHARACTERS = 1_500_000  # in a gallery
_LONGEST_TEXT = 4000


def text_of(content: Any) -> str:
    """Format a text, a conversation or any other value for a card. A long one keeps its start and its end."""
    turns = [mapping(turn) for turn in listed(content)]
    if isinstance(content, str):
        text = content
    elif turns and all("role" in turn and "content" in turn for turn in turns):
        text = "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)
    else:
        text = "" if content is None else json.dumps(content, ensure_ascii=False, default=str)
    if (excess := len(text) - _LONGEST_TEXT) <= 0:
        return text
    return f"{text[: _LONGEST_TEXT // 2]}\n[... {excess:,} characters left out ...]\n{text[-_LONGEST_TEXT // 2 :]}"


def cards_of(items: Sequence[Any], make: Callable[[Any], Card]) -> list[Card]:
    """Make cards of evenly spaced items, as many as keep the page quick."""
    cards = list(map(make, evenly(items, MOST_CARDS)))
    size = sum(len(card.prompt) + sum(len(passage.text) + 100 for passage in card.passages) for card in cards)
    return evenly(cards, max(2, len(cards) * _MOST_CHARACTERS // max(size, 1)))


def how_many(cards: Sequence[Card], total: int, things: str, log: Log | None = None) -> str:
    """Write the caption that says how many of the items a gallery shows."""
    if log and log.is_long:
        return f"{len(cards):,} {things}, from evenly spaced places in a file of {log.size / 1e6:,.0f} MB."
    return (
        f"All {total:,} {things}." if len(cards) == total else f"{len(cards):,} of {total:,} {things}, evenly spaced."
    )
