"""The layouts whose responses have no order: examples to imitate, and candidates to score."""

from rloom.data import layouts
from rloom.data.cells import Cells
from rloom.data.layouts import CANDIDATE, Header, Layout, Recogniser
from rloom.records import Example

_SURELY_RESPONSES = ("completion", "response")
# Beside `messages` these hold something else, such as the number that a solution must reach.
_PERHAPS_RESPONSES = ("output", "label", "answer", "summary", "solution")


def completions(header: Header) -> Layout | None:
    return _one_response(header, _SURELY_RESPONSES)


def answers(header: Header) -> Layout | None:
    return _one_response(header, _PERHAPS_RESPONSES)


def _one_response(header: Header, names: tuple[str, ...]) -> Layout | None:
    context, response = header.context(), header.first(*names)
    if context.column is None or response is None:
        return None

    def read(cells: Cells) -> Example:
        return Example(cells.origin, context.prompt(cells), [cells.content(response)])

    return Layout("a prompt and its response", [*context.columns, response], read, single=True)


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
        return Example(cells.origin, messages[: turns[-1]], [[messages[turns[-1]]]], whole_conversation=True)

    return Layout("conversations", ["system", name], read, single=True)


def response_lists(header: Header) -> Layout | None:
    context, name = header.context(), header.first("responses", "completions", "candidates", "samples", "outputs")
    if context.column is None or name is None:
        return None

    def read(cells: Cells) -> Example:
        return Example(cells.origin, context.prompt(cells), cells.contents(name))

    return Layout("lists of responses", [*context.columns, name], read)


def candidate_columns(header: Header) -> Layout | None:
    """A gold `answer` is no candidate. Each row's own columns count, since later rows may have more."""
    context, names = header.context(), [name for name in header.names if CANDIDATE.match(name)]
    if context.column is None or not names:
        return None

    def read(cells: Cells) -> Example:
        own = [name for name in cells.names if CANDIDATE.match(name)]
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
        return Example(cells.origin, prompt, [text.removeprefix(prompt) if isinstance(prompt, str) else text])

    return Layout("plain texts", [*context.columns, "text"], read, single=True)


def questions(header: Header) -> Layout | None:
    """Prompts under any of their usual names."""
    context = header.context()
    if context.column is None:
        return None
    return Layout("prompts", context.columns, lambda cells: Example(cells.origin, context.prompt(cells)))


_PAIRS: tuple[Recogniser, ...] = (layouts.pairs, layouts.labelled_pairs)
TO_IMITATE = (*_PAIRS, completions, conversations, layouts.scored_lists, answers, texts)
TO_SCORE = (
    *_PAIRS,
    layouts.scored_lists,
    candidate_columns,
    response_lists,
    layouts.scored_responses,
    completions,
    conversations,
    answers,
    texts,
)
TO_ANSWER = (*_PAIRS, layouts.prompts, layouts.scored_lists, questions)
