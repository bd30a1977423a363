"""Prompts and answers on a page: how many, and how much of each."""

import json
from collections.abc import Callable, Mapping, Sequence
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
        text = "\n\n".join(f"{turn['role']}: {_turn_text(turn)}" for turn in turns)
    else:
        text = "" if content is None else json.dumps(content, ensure_ascii=False, default=str)
    if (excess := len(text) - _LONGEST_TEXT) <= 0:
        return text
    return f"{text[: _LONGEST_TEXT // 2]}\n[... {excess:,} characters left out ...]\n{text[-_LONGEST_TEXT // 2 :]}"


def turns_of(messages: Any) -> list[tuple[str, str]]:
    """Format an episode's transcript for a card: each message's role, with a tool's name, and its text."""
    turns = [turn for turn in map(mapping, listed(messages)) if "role" in turn]
    return [(f"{turn['role']} {turn.get('name', '')}".strip(), text_of(_turn_text(turn))) for turn in turns]


def _turn_text(turn: Mapping[str, Any]) -> str:
    functions = (mapping(mapping(call).get("function")) for call in listed(turn.get("tool_calls")))
    calls = (f"{f.get('name')}({json.dumps(f.get('arguments'), ensure_ascii=False, default=str)})" for f in functions)
    reasoning = turn.get("reasoning_content") or turn.get("thinking")
    return "\n".join(
        filter(None, [reasoning and f"<think>{reasoning}</think>", str(turn.get("content") or ""), *calls])
    )


def cards_of(items: Sequence[Any], make: Callable[[Any], Card]) -> list[Card]:
    """Make cards of evenly spaced items, as many as keep the page quick."""
    cards = list(map(make, evenly(items, MOST_CARDS)))
    texts = (text for card in cards for p in card.passages for text in (p.text, *(text for _, text in p.turns)))
    size = sum(len(card.prompt) for card in cards) + sum(len(text) + 100 for text in texts)
    return evenly(cards, max(2, len(cards) * _MOST_CHARACTERS // max(size, 1)))


def how_many(cards: Sequence[Card], total: int, things: str, log: Log | None = None) -> str:
    """Write the caption that says how many of the items a gallery shows."""
    if log and log.is_long:
        return f"{len(cards):,} {things}, from evenly spaced places in a file of {log.size / 1e6:,.0f} MB."
    return (
        f"All {total:,} {things}." if len(cards) == total else f"{len(cards):,} of {total:,} {things}, evenly spaced."
    )
