"""The layouts whose responses have no order: examples to imitate, candidates to score, and gold answers."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from rloom.data import layouts
from rloom.data.cells import Cells
from rloom.data.conversations import is_within, plain_text
from rloom.data.layouts import CANDIDATE, Context, Header, Layout, Recogniser, questions, with_system_column
from rloom.data.rows import BadRow, is_false, plain_name
from rloom.records import Content, Example

RESPONSES = ("completion", "response")
# Beside `messages`, or a column that is listed earlier here, these hold something else, such as the expected number.
_FALLBACK_RESPONSES = ("output", "solution", "answer", "summary", "label")
_NUMBERED = re.compile(r"(response|completion|output|answer)_(\d+|[a-z])")

_ANSWER_COLUMN = re.compile(
    r"(.*[-_])?(answer|reference|completion|response|solution)|reference[-_]?\d+|chosen|label|output|summary|messages"
    r"|conversations"
)


# The columns that may say whether a row's response is one to imitate, and the words in which they do.
LABEL_COLUMNS = ("label", "kto_tag", "desirable", "correct", "is_correct", "weight", "loss_weight", "train")
_BAD = {"false", "bad", "undesirable", "rejected", "incorrect", "wrong"}
_GOOD = {"true", "good", "desirable", "chosen", "correct", "right"}
_BITS = {"0", "1", "0.0", "1.0", "0,0", "1,0"}
_SIGNS = {"-1", "1", "-1.0", "1.0"}


def verdict_columns(header: Header, layout: Layout) -> dict[str, set[str]]:
    """Return the columns that say whether a row's response is good, each with its own words for a bad one, if any.

    TRL's unpaired preferences have one. A label with other values is a class or a gold answer. So is a 0 or 1 beside a
    plain text or several responses, and one that is always 0 beside a worked solution.
    """

    def own_words(name: str, values: set[str]) -> set[str]:
        # A `label` of yes or no is more often the answer to the question, and one that is always -1 is withheld.
        if values <= {"yes", "no"} and name != "label":
            return {"no"}
        return {"-1", "-1.0"} if len(values) > 1 and values <= _SIGNS and layout.responses else set()

    def is_verdict(name: str, values: set[str]) -> bool:
        if name == "kto_tag" or (name == "label" and header.first(*RESPONSES)):
            return True
        if name.endswith("weight"):
            return values <= _BITS or any(map(is_false, values))
        is_gold = bool({"solution", "answer"}.intersection(layout.responses)) and all(map(is_false, values))
        return values <= _BAD | _GOOD | (_BITS if layout.responses and not is_gold else set())

    labels = {name: set(values) for name, values in header.labels.items() if name not in layout.columns}
    words = {name: own_words(name, values) for name, values in labels.items()}
    return {name: words[name] for name, values in labels.items() if words[name] or is_verdict(name, values)}


def says_more_than_a_verdict(values: Collection[str], own_words: Collection[str]) -> bool:
    """Whether a verdict column has other values than good and bad, such as ratings."""
    return not own_words and not set(values) <= _BAD | _GOOD | _BITS


def is_labelled_bad(cells: Cells, verdicts: Mapping[str, set[str]]) -> bool:
    """Whether any of the `verdict_columns` rejects the row's response."""
    words = {name: str(cells.get(name)).strip().lower() for name in verdicts if cells.filled(name)}
    if not verdicts.get("kto_tag") and words.get("kto_tag", "true") not in _BAD | _GOOD | _BITS:
        raise cells.bad(f"`{cells.label('kto_tag')}` must be true or false, not {cells.get('kto_tag')!r}.")
    return any(word in _BAD or word in verdicts[name] or is_false(word) for name, word in words.items())


def completions(header: Header) -> Layout | None:
    """Recognise a prompt with a `completion` or a `response`."""
    return _one_response(header, RESPONSES)


def answers(header: Header) -> Layout | None:
    """Recognise a prompt whose response has another name, such as `output` or `answer`."""
    return _one_response(header, _FALLBACK_RESPONSES)


def _one_response(header: Header, names: tuple[str, ...]) -> Layout | None:
    context, name = header.context(), header.first(*names)
    if context.column is None or name is None:
        return None

    def read(cells: Cells) -> Example:
        response = cells.content(name)
        if isinstance(cells.get(name), str) and _is_another_chat(response, cells, context):
            response = cells.text(name)
        if isinstance(response, str):
            return Example(cells.origin, context.prompt(cells), [response], single=True)
        return Example(cells.origin, *context.with_responses(cells, [response]), single=True)

    others = [other for other in names if other in header.names and other != name and other not in header.gold]
    rivals = [] if name in header.mapped else [other for other in others if other != "label"]
    return Layout("a prompt and its response", [*context.columns, name], read, responses=[name], rivals=rivals)


def _is_another_chat(response: Content, cells: Cells, context: Context) -> bool:
    """Whether a response is a chat that a prompt in plain text asks the model to write, and not the row's own."""
    if isinstance(response, str) or response[0]["role"] == "assistant":
        return False
    prompt = cells.content(context.column) if context.column else ""
    return isinstance(prompt, str) and not is_within(prompt, response)


def conversations(header: Header) -> Layout | None:
    """Recognise whole conversations. The last assistant turn is the response. Whatever follows it is left out."""
    name = header.first("messages", "conversations")
    if name is None:
        return None

    def read(cells: Cells) -> Example:
        messages = with_system_column(cells, cells.conversation(name))
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not turns:
            raise cells.bad(f"`{cells.label(name)}` has no turn whose role is `assistant`.")
        if turns[-1] < len(messages) - 1:
            cells.parts_dropped.add("turns_after_answer")
        return Example(
            cells.origin, messages[: turns[-1]], [[messages[turns[-1]]]], single=True, whole_conversation=True
        )

    return Layout("conversations", ["system", name], read, responses=[name])


def response_lists(header: Header) -> Layout | None:
    """Recognise a prompt with a list of responses."""
    context, name = header.context(), header.first("responses", "completions", "candidates", "samples", "outputs")
    if context.column is None or name is None:
        return None

    def read(cells: Cells) -> Example:
        return Example(cells.origin, context.prompt(cells), cells.contents(name))

    return Layout("lists of responses", [*context.columns, name], read)


def candidate_columns(header: Header) -> Layout | None:
    """Recognise a prompt with one column for each candidate.

    A gold `answer` is no candidate. Each row's own columns count, since later rows may have more.
    """
    context = header.context()
    pattern = CANDIDATE.match if any(map(CANDIDATE.match, header.names)) else _NUMBERED.fullmatch
    names = list(filter(pattern, header.names))
    if context.column is None or not names or (len(names) == 1 and header.first(*RESPONSES)):
        return None

    def read(cells: Cells) -> Example:
        row_names = list(filter(pattern, cells.names))
        gaps = tuple(index for index, name in enumerate(row_names) if cells.get(name) is None)
        responses = [cells.content(name) for name in row_names if cells.get(name) is not None]
        return Example(cells.origin, context.prompt(cells), responses, gaps=gaps)

    return Layout("candidates", [*context.columns, *names], read)


def texts(header: Header) -> Layout | None:
    """Recognise plain texts. Beside a prompt, `text` may be the response or both together."""
    if "text" not in header.names:
        return None
    context = header.context()

    def read(cells: Cells) -> Example:
        prompt, text = context.prompt(cells), cells.text("text")
        response = text.removeprefix(prompt) if isinstance(prompt, str) else text
        return Example(cells.origin, prompt, [response], single=True)

    return Layout("plain texts", [*context.columns, "text"], read)


def scored_texts(header: Header) -> Layout | None:
    """Recognise scored lists; but a `text` with one `score` is a plain text that was rated."""
    lists, plain = layouts.scored_lists(header), texts(header)
    if lists is None or plain is None or "scores" in header.names:
        return lists

    def read(cells: Cells) -> Example:
        return (lists if isinstance(cells.structure("score"), list) else plain).read(cells)

    return replace(lists, name="scored texts", read=read)


def _with_optional_score(recogniser: Recogniser) -> Recogniser:
    """Let a layout of one response have a score, by which the rows of one prompt rank."""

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
    """Recognise prompts, and read `messages` where `prompt` only repeats its first user turn.

    Chat data sets do that, and it is the conversation that `rloom sft` trains on.
    """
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


_PAIRS: tuple[Recogniser, ...] = (layouts.pairs, layouts.labelled_pairs)
SFT_LAYOUTS = (*_PAIRS, completions, conversations, scored_texts, answers, texts)
SCORE_LAYOUTS = (
    *_PAIRS,
    scored_texts,
    candidate_columns,
    response_lists,
    *map(_with_optional_score, (completions, conversations, answers)),
    texts,
)
QUESTION_LAYOUTS = (*_PAIRS, chat_prompts, layouts.scored_lists, questions)


def read_gold_answers(layout: Layout, cells: Cells, example: Example, named: Sequence[str] | None) -> dict[str, str]:
    """Return a row's gold answers by column: those `named`, or else those whose names say so. A row may lack any."""
    return {cells.label(name): text for name, text in _answers(layout, cells, example, named) if text.strip()}


def _answers(layout: Layout, cells: Cells, example: Example, named: Sequence[str] | None) -> Iterator[tuple[str, str]]:
    wanted = None if named is None else set(map(plain_name, named))
    # Whole transcripts have been split into a prompt and its responses.
    split = dict(zip(("chosen", "rejected"), example.responses, strict=False)) if "chosen" in layout.columns else {}
    for name in cells.names:
        chosen = _ANSWER_COLUMN.fullmatch(name) if wanted is None else {name, plain_name(cells.label(name))} & wanted
        repeats = name == "messages" and split and wanted is None
        rejected = example.labelled_bad and name in (*RESPONSES, "output", "messages", "conversations")
        if not chosen or repeats or rejected or not cells.filled(name):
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
    """Return the text of a gold answer. A conversation gives one only if its last turn follows the prompt."""
    if isinstance(content, str):
        return content
    turns = [message for message in content if message["role"] == "assistant"]
    follows = content[:-1] == prompt or len(turns) == 1
    return turns[-1]["content"] if turns and follows and content[-1] is turns[-1] else ""
