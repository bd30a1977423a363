"""The answers that a row holds beside its prompt."""

import re
from collections.abc import Iterator, Sequence

from rloom.data.cells import Cells
from rloom.data.layouts import Layout
from rloom.data.rows import BadRow, plain_name
from rloom.data.unranked import RESPONSES, is_labelled_bad
from rloom.records import Content, Example
from rloom.text.dialogue import plain_text

_ANSWER_COLUMN = re.compile(
    r"(.*[-_])?(answer|reference|completion|response|solution)|reference[-_]?\d+|chosen|label|output|summary|messages"
    r"|conversations"
)


def reference_answers(layout: Layout, cells: Cells, example: Example, named: Sequence[str] | None) -> dict[str, str]:
    """By column: those `named`, or else those whose names say so. A row may lack any."""
    return {cells.label(name): text for name, text in _answers(layout, cells, example, named) if text.strip()}


def _answers(layout: Layout, cells: Cells, example: Example, named: Sequence[str] | None) -> Iterator[tuple[str, str]]:
    wanted = None if named is None else set(map(plain_name, named))
    # Whole transcripts have been split into a prompt and its responses.
    split = dict(zip(("chosen", "rejected"), example.responses, strict=False)) if "chosen" in layout.columns else {}
    for name in cells.names:
        chosen = _ANSWER_COLUMN.fullmatch(name) if wanted is None else {name, plain_name(cells.label(name))} & wanted
        repeats = name == "messages" and split and wanted is None
        if not chosen or repeats or not cells.filled(name) or (name in RESPONSES and is_labelled_bad(cells)):
            continue
        try:
            yield name, plain_text(split[name]) if name in split else _answer(_content(cells, name), example.prompt)
        except BadRow:
            if wanted is not None or isinstance(cells.get(name), str):  # else it is some other `label`, say
                raise


def _content(cells: Cells, name: str) -> Content:
    value = cells.get(name)
    if name in ("messages", "conversations"):
        return cells.conversation(name)
    return str(value) if type(value) in (int, float) else cells.content(name)


def _answer(content: Content, prompt: Content) -> str:
    """A conversation answers the prompt only if its last turn follows that prompt."""
    if isinstance(content, str):
        return content
    turns = [message for message in content if message["role"] == "assistant"]
    follows = content[:-1] == prompt or len(turns) == 1
    return turns[-1]["content"] if turns and follows and content[-1] is turns[-1] else ""
