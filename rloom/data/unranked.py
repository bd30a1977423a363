"""The layouts whose responses have no order: examples to imitate, and candidates to score."""

import re
from dataclasses import replace

from rloom.data import layouts
from rloom.data.cells import Cells
from rloom.data.layouts import CANDIDATE, Header, Layout, Recogniser
from rloom.records import Example

RESPONSES = ("completion", "response")
# Beside `messages`, or beside one before them here, these hold something else, such as the number to be reached.
_PERHAPS_RESPONSES = ("output", "solution", "answer", "summary", "label")
_NUMBERED = re.compile(r"(response|completion|output|answer)_(\d+|[a-z])")


def is_labelled_bad(cells: Cells) -> bool:
    """As in TRL's unpaired preferences. Beside a `text`, a label is some class."""
    return any(map(cells.has, RESPONSES)) and cells.says_no("label")


def completions(header: Header) -> Layout | None:
    return _one_response(header, RESPONSES)


def answers(header: Header) -> Layout | None:
    return _one_response(header, _PERHAPS_RESPONSES)


def _one_response(header: Header, names: tuple[str, ...]) -> Layout | None:
    context, name = header.context(), header.first(*names)
    if context.column is None or name is None:
        return None

    def read(cells: Cells) -> Example:
        response = cells.content(name)
        if isinstance(response, str):
            return Example(cells.origin, context.prompt(cells), [response], single=True)
        return Example(cells.origin, *context.with_responses(cells, [response]), single=True)

    rivals = [other for other in names if other in header.names and other != name and name not in header.mapped]
    return Layout("a prompt and its response", [*context.columns, name], read, rivals=rivals)


def conversations(header: Header) -> Layout | None:
    """The last assistant turn is the response. Whatever follows it is left out."""
    name = header.first("messages", "conversations")
    if name is None:
        return None

    def read(cells: Cells) -> Example:
        messages = cells.conversation(name)
        if cells.filled("system") and not any(message["role"] == "system" for message in messages):
            messages = [{"role": "system", "content": cells.text("system")}, *messages]
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        if not turns:
            raise cells.bad(f"`{cells.label(name)}` has no turn whose role is `assistant`.")
        return Example(
            cells.origin, messages[: turns[-1]], [[messages[turns[-1]]]], single=True, whole_conversation=True
        )

    return Layout("conversations", ["system", name], read)


def response_lists(header: Header) -> Layout | None:
    context, name = header.context(), header.first("responses", "completions", "candidates", "samples", "outputs")
    if context.column is None or name is None:
        return None

    def read(cells: Cells) -> Example:
        return Example(cells.origin, context.prompt(cells), cells.contents(name))

    return Layout("lists of responses", [*context.columns, name], read)


def candidate_columns(header: Header) -> Layout | None:
    """A gold `answer` is no candidate. Each row's own columns count, since later rows may have more."""
    context = header.context()
    pattern = CANDIDATE.match if any(map(CANDIDATE.match, header.names)) else _NUMBERED.fullmatch
    names = list(filter(pattern, header.names))
    if context.column is None or not names or (len(names) == 1 and header.first(*RESPONSES)):
        return None

    def read(cells: Cells) -> Example:
        own = list(filter(pattern, cells.names))
        gaps = tuple(at for at, name in enumerate(own) if cells.get(name) is None)
        responses = [cells.content(name) for name in own if cells.get(name) is not None]
        return Example(cells.origin, context.prompt(cells), responses, gaps=gaps)

    return Layout("candidates", [*context.columns, *names], read)


def texts(header: Header) -> Layout | None:
    """Beside a prompt, `text` may be the response or both together."""
    if "text" not in header.names:
        return None
    context = header.context()

    def read(cells: Cells) -> Example:
        prompt, text = context.prompt(cells), cells.text("text")
        response = text.removeprefix(prompt) if isinstance(prompt, str) else text
        return Example(cells.origin, prompt, [response], single=True)

    return Layout("plain texts", [*context.columns, "text"], read)


def scored_texts(header: Header) -> Layout | None:
    """Scored lists; but a `text` with one `score` is a plain text that was rated."""
    lists, plain = layouts.scored_lists(header), texts(header)
    if lists is None or plain is None or "scores" in header.names:
        return lists

    def read(cells: Cells) -> Example:
        return (lists if isinstance(cells.structure("score"), list) else plain).read(cells)

    return replace(lists, name="scored texts", read=read)


def _rated(recogniser: Recogniser) -> Recogniser:
    """Rows of one response may have a score, by which those of one prompt rank."""

    def recognise(header: Header) -> Layout | None:
        layout, name = recogniser(header), header.first("score", "reward")
        if layout is None or name is None:
            return layout

        def read(cells: Cells) -> Example:
            example = layout.read(cells)
            is_note = name == "reward" and not re.search(r"\d", str(cells.get(name)))
            return example if is_note or not cells.filled(name) else replace(example, scores=[cells.number(name)])

        return replace(layout, columns=[*layout.columns, name], read=read)

    return recognise


def chat_prompts(header: Header) -> Layout | None:
    """Chat data sets repeat their first user turn as `prompt`. It is the conversation that `rloom sft` learns."""
    layout, context = layouts.prompts(header), header.context("messages")
    if layout is None or not {"prompt", "messages"} <= set(layout.columns):
        return layout

    def read(cells: Cells) -> Example:
        if isinstance(cells.get("prompt"), str) and isinstance(cells.structure("messages"), list):
            asked = [message["content"] for message in cells.conversation("messages") if message["role"] == "user"]
            if asked[:1] == [cells.get("prompt")]:
                return Example(cells.origin, context.prompt(cells))
        return layout.read(cells)

    return replace(layout, read=read)


def questions(header: Header) -> Layout | None:
    """Prompts under any of their usual names."""
    context = header.context()
    if context.column is None:
        return None
    return Layout("prompts", context.columns, lambda cells: Example(cells.origin, context.prompt(cells)))


_PAIRS: tuple[Recogniser, ...] = (layouts.pairs, layouts.labelled_pairs)
TO_IMITATE = (*_PAIRS, completions, conversations, scored_texts, answers, texts)
TO_SCORE = (
    *_PAIRS,
    scored_texts,
    candidate_columns,
    response_lists,
    *map(_rated, (completions, conversations, answers)),
    texts,
)
TO_ANSWER = (*_PAIRS, chat_prompts, layouts.scored_lists, questions)
