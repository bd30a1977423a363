"""The layouts of prompts and of preferences: which columns a row has, and what they mean.

Each is a function that looks at the columns and, if it fits, says how to read. A layout's `read` gives an `Example`, or
raises `BadRow`.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rloom.data.cells import PROMPT_COLUMNS, Cells
from rloom.data.conversations import as_conversation, is_blank, is_transcript, is_within, shared_start, split_prompt
from rloom.data.rows import plain_name
from rloom.errors import UserError
from rloom.records import Content, Example, Message, TokenIds

SEPARATOR = "<sep>"
_PAIR = (1.0, 0.0)
CANDIDATE = re.compile(
    r"(?!.*(_id|_idx|_index|_type|_name|_count|_size|_rate|_weight|score|reward|source|model|rationale)s?$)"
    r"(sample_|ans_|gpt4)"
)
# HelpSteer3's and HelpSteer2's. Below 0 the first response is the better, and above 0 the second.
SIGNED_LABELS = ("overall_preference", "preference_strength")
_TIES = {"tie", "tie (bothbad)", "equal", "same", "both", "neither", "draw"}


@dataclass(frozen=True)
class Context:
    """The columns that make up a row's prompt, which may stand in several of them, within the responses, or in both."""

    column: str | None
    others: Collection[str]  # all of the file's columns

    @property
    def columns(self) -> list[str | None]:
        if self.column is None:
            return []
        return ["system", "history", self.column, self._material]

    @property
    def _material(self) -> str | None:
        """The column that an instruction is about: Alpaca's `input`, or Dolly's `context`."""
        return ("input" if "input" in self.others else "context") if self.column == "instruction" else None

    def prompt(self, cells: Cells) -> Content:
        """Put the row's prompt together from its columns."""
        name = self.column or ("prompt" if cells.filled("prompt") else None)  # perhaps the first rows had none
        if name is None:
            return ""
        prompt = (
            before_the_answer(cells.conversation(name))
            if name in ("conversations", "messages")
            else cells.content(name)
        )
        if name == "instruction" and isinstance(prompt, str):
            material = self._material or ""
            prompt = as_conversation(prompt + "\n\n" + cells.text(material) if cells.filled(material) else prompt)
        return self.introduced(cells, prompt)

    def introduced(self, cells: Cells, prompt: Content) -> Content:
        """Put the row's system message and its history before `prompt`."""
        if not ("system" in self.others or "history" in self.others):
            return prompt
        # Rows in which these are empty are conversations too, so that all of a file gets the same template.
        return with_system_column(cells, as_conversation(prompt), _history(cells))

    def with_responses(self, cells: Cells, responses: Sequence[Any]) -> tuple[Content, Sequence[Content]]:
        """Return the prompt and the responses.

        Responses that are whole conversations or transcripts bring their own prompt.
        """
        if len({isinstance(response, str) for response in responses}) > 1:
            raise cells.bad("one response is text and another is a conversation.")
        if any(response == [] for response in responses):
            raise cells.bad("a response is a conversation without messages.")
        prompt = self.prompt(cells)
        if not responses or (prompt and not all(_is_whole(response, prompt) for response in responses)):
            return prompt, responses
        shared, responses = split_prompt(responses)
        if isinstance(shared, list) and not any(turn["role"] == "system" for turn in shared):
            shared = [turn for turn in as_conversation(prompt) if turn["role"] == "system"] + shared
        if prompt and not is_within(prompt, shared + responses[0]):
            cells.parts_dropped.add("prompt_column")
        return shared, responses


def with_system_column(cells: Cells, turns: list[Message], history: Sequence[Message] = ()) -> list[Message]:
    """Put the row's `system` column and `history` before a conversation. Its own system message takes precedence."""
    system = cells.system_message()
    own = [turn["content"] for turn in turns if turn["role"] in ("system", "developer")]
    if system and own and system[0]["content"] not in own:
        cells.parts_dropped.add("system_column")
    return [*([] if own else system), *history, *turns]


def before_the_answer(messages: list[Message]) -> list[Message]:
    """Drop the assistant's turns at the end."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end]


def _history(cells: Cells) -> list[Message]:
    turns = []
    for exchange in cells.items("history") if cells.filled("history") else []:
        if not (isinstance(exchange, list | tuple) and [type(turn) for turn in exchange] == [str, str]):
            raise cells.bad("`history` must list pairs of texts: a user's turn and the answer to it.")
        turns += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
    return turns


def _is_whole(response: Content, prompt: Content) -> bool:
    """Whether a response is a whole conversation or transcript, with the prompt in it."""
    if isinstance(response, str):
        return is_transcript(response)
    if response[0]["role"] != "user":
        return response[0]["role"] in ("system", "developer")
    # After an assistant's turn, a user's may also be the next one.
    turns = as_conversation(prompt)
    return turns[-1]["role"] != "assistant" or response[0] == next((t for t in turns if t["role"] == "user"), None)


@dataclass(frozen=True)
class Header:
    """The column names of a file, from which its layout is recognised."""

    names: Collection[str]  # those of the first rows, as rloom calls them
    mapped: Collection[str]  # those that `columns` names
    data_names: Mapping[str, str]  # those of any row, each with the data's name for it
    gold: Collection[str] = ()  # those that `columns` names for reward functions, which are not to be the response
    labels: Mapping[str, Collection[str]] = field(default_factory=dict)  # the values of the columns that may be labels

    def first(self, *wanted: str) -> str | None:
        """Return the first of the `wanted` columns that is there. One that the user mapped goes before the others."""
        there = [name for name in wanted if name in self.names]
        return min(there, key=lambda name: (name in self.gold, name not in self.mapped), default=None)

    def context(self, *wanted: str) -> Context:
        """Find the prompt's columns, among the `wanted` names or else the usual ones."""
        column = self.first(*wanted or PROMPT_COLUMNS)
        return Context("instruction" if column == "input" and "instruction" in self.names else column, self.data_names)


@dataclass(frozen=True)
class Layout:
    """One arrangement of columns, and the function that reads a row of it into an `Example`."""

    name: str
    columns: Sequence[str | None]  # those that it reads, if they are there
    read: Callable[[Cells], Example]
    grouped: bool = False  # rows with the same prompt belong together
    responses: Sequence[str] = ()  # the column of a row's one response
    rivals: Sequence[str] = ()  # columns that it does not read, though they might be the response


def prompts(header: Header) -> Layout | None:
    """Recognise prompts alone, in `prompt` or `messages`."""
    if header.first("prompt", "messages") is None:
        return None
    names = [name for name in ("prompt", "messages") if name in header.data_names]
    names = [name for name in names if name in header.mapped] or names
    context = header.context()

    def read(cells: Cells) -> Example:
        name = next((name for name in names if cells.get(name) is not None), None)
        if name is None and not any(map(cells.has, names)):
            cells.required(names[0])
        prompt = before_the_answer(cells.conversation(name)) if name == "messages" else name and cells.content(name)
        return Example(cells.origin, context.introduced(cells, prompt) if prompt and not is_blank(prompt) else "")

    return Layout("prompts", ["system", "history", *names], read)


def questions(header: Header) -> Layout | None:
    """Recognise prompts under any of their usual names."""
    context = header.context()
    if context.column is None:
        return None
    return Layout("prompts", context.columns, lambda cells: Example(cells.origin, context.prompt(cells)))


def _other_prompts(header: Header) -> Layout | None:
    """Recognise prompts under their other names, such as Alpaca's, where there is no `prompt`."""
    return None if prompts(header) else questions(header)


def tokenised_pairs(header: Header) -> Layout | None:
    """Recognise preference pairs that are token ids already."""
    sides = ("chosen", "rejected")
    ids = [header.first(f"input_ids_{side}", f"{side}_input_ids", f"{side}_ids") or "" for side in sides]
    masks = [header.first(f"attention_mask_{side}", f"{side}_attention_mask") for side in sides]
    prompt, prompt_mask = header.first("prompt_input_ids", "prompt_ids"), header.first("prompt_attention_mask")

    def unmasked(cells: Cells, name: str, mask_name: str | None) -> TokenIds:
        tokens = cells.integers(name)
        if mask_name is not None:
            mask = cells.integers(mask_name)
            if len(mask) != len(tokens):
                raise cells.bad(f"`{name}` has {len(tokens)} entries, but `{mask_name}` has {len(mask)}.")
            tokens = tokens[mask != 0]
        if not len(tokens):
            raise cells.bad(f"`{name}` holds no tokens.")
        return tokens

    def read(cells: Cells) -> Example:
        tokens = [unmasked(cells, name, mask) for name, mask in zip(ids, masks, strict=True)]
        if prompt is not None:  # as DPO trainers leave them: the responses may or may not include it
            start = unmasked(cells, prompt, prompt_mask)
            if not all(
                np.array_equal(sequence[: len(start) - 1], start[:-1]) and len(sequence) > len(start) > 1
                for sequence in tokens
            ):
                tokens = [np.concatenate([start, sequence]) for sequence in tokens]
        return _with_margin_and_type(cells, Example(cells.origin, "", (), _PAIR, token_ids=tokens))

    return (
        Layout("pre-tokenised pairs", [prompt, prompt_mask, *ids, *masks, "margin", "type"], read) if all(ids) else None
    )


def pairs(header: Header) -> Layout | None:
    """Recognise preference pairs in `chosen` and `rejected`."""
    if not {"chosen", "rejected"} <= set(header.names):
        return None
    context = header.context()
    kinds = {None: "pairs of whole texts", "conversations": "ShareGPT pairs", "instruction": "Alpaca pairs"}

    def read(cells: Cells) -> Example:
        return _ranked(cells, context, [cells.content("chosen"), cells.content("rejected")], _PAIR)

    return Layout(kinds.get(context.column, "pairs"), [*context.columns, "chosen", "rejected", "margin", "type"], read)


def labelled_pairs(header: Header) -> Layout | None:
    """Recognise two responses and a label that names the better one, or whose sign does."""
    stems, suffixes = ("response", "output", "answer", "completion", "summary"), ("01", "12", "ab")
    options = ([f"{stem}{gap}{suffix}" for suffix in both] for stem in stems for gap in ("_", "") for both in suffixes)
    answers = next((names for names in options if all(name in header.names for name in names)), None)
    label = header.first("better_response_id", "label", "preference", "winner", "choice", *SIGNED_LABELS)
    if answers is None or label is None:
        return None
    signed = label in SIGNED_LABELS or plain_name(header.data_names.get(label, "")) in SIGNED_LABELS
    context = header.context(*PROMPT_COLUMNS, *["context"] * signed)

    def read(cells: Cells) -> Example:
        scores = _scores_by_sign(cells.number(label)) if signed else _scores_by_label(cells, label, answers)
        return _ranked(cells, context, [cells.content(name) for name in answers], scores)

    name = "two answers and a signed preference" if signed else "two answers and a label"
    return Layout(name, [*context.columns, *answers, label, "margin", "type"], read)


def scored_lists(header: Header) -> Layout | None:
    """Recognise a list of responses beside a list of their scores."""
    texts, scores = header.first("text", "responses"), header.first("scores", "score")
    if texts is None or scores is None:
        return None
    context = header.context()

    def read(cells: Cells) -> Example:
        responses: list[Any] = cells.contents(texts) if texts == "responses" else list(cells.texts(texts))
        values = cells.numbers(scores)
        if len(responses) != len(values):
            raise cells.bad(f"`{texts}` has {len(responses)} entries, but `{scores}` has {len(values)}.")
        if texts == "responses" or not any(SEPARATOR in text for text in responses):
            prompt = context.prompt(cells)
            if texts == "text" and isinstance(prompt, str) and all(text.startswith(prompt) for text in responses):
                responses = [text.removeprefix(prompt) for text in responses]
            return _ranked(cells, context, responses, values)
        end = shared_start(responses).rfind(SEPARATOR)
        if end < 0:
            raise cells.bad(f"the entries of `{texts}` do not all start with the same query and {SEPARATOR}.")
        answers = [text[end + len(SEPARATOR) :] for text in responses]
        return _with_margin_and_type(cells, Example(cells.origin, responses[0][:end], answers, values))

    return Layout("scored lists", [*context.columns, texts, scores, "margin", "type"], read)


def scored_responses(header: Header) -> Layout | None:
    """Recognise one response and its score in each row. Rows with the same prompt form a ranking."""
    context = header.context()
    response, score = header.first("response", "completion", "output", "answer"), header.first("score", "reward")
    if context.column is None or response is None or score is None:
        return None

    def read(cells: Cells) -> Example:
        return Example(cells.origin, context.prompt(cells), [cells.content(response)], [cells.number(score)])

    return Layout("one scored response per row", [*context.columns, response, score], read, grouped=True)


def candidates(header: Header) -> Layout | None:
    """Recognise candidates in columns such as `sample_0` and `sample_1`.

    Without a gold `answer` they have no order. With one, it goes above each of them, as in APO.
    """
    context = header.context("query", "instruction", "prompt")
    names = [name for name in header.names if CANDIDATE.match(name)]
    if context.column is None or not names:
        return None
    gold = header.first("answer")

    def read(cells: Cells) -> Example:
        answers = [cells.content(name) for name in names if cells.filled(name)]
        if gold is None:
            return Example(cells.origin, context.prompt(cells), answers)
        scores = [1.0] + [0.0] * len(answers)
        return Example(cells.origin, context.prompt(cells), [cells.content(gold), *answers], scores, apo=True)

    name = "candidates, ranked below their gold answer as `type: apo`" if gold else "candidates"
    return Layout(name, [*context.columns, *names, gold], read)


Recogniser = Callable[[Header], Layout | None]
WITH_RESPONSES: tuple[Recogniser, ...] = (
    tokenised_pairs,
    pairs,
    labelled_pairs,
    scored_responses,
    scored_lists,
    candidates,
)
WITH_PROMPTS: tuple[Recogniser, ...] = (
    pairs,
    labelled_pairs,
    prompts,
    scored_responses,
    scored_lists,
    candidates,
    _other_prompts,
)


def _ranked(cells: Cells, context: Context, responses: Sequence[Content], scores: Sequence[float]) -> Example:
    return _with_margin_and_type(cells, Example(cells.origin, *context.with_responses(cells, responses), scores))


def _with_margin_and_type(cells: Cells, example: Example) -> Example:
    if not (cells.has("margin") or cells.has("type")):
        return example
    margin = cells.number("margin") if cells.filled("margin") else 0.0
    return replace(example, margin=margin, apo=str(cells.get("type")).strip().lower() == "apo")


def _scores_by_sign(preference: float) -> tuple[float, float]:
    return float(preference < 0), float(preference > 0)


def _scores_by_label(cells: Cells, name: str, answers: list[str]) -> tuple[float, float]:
    """Return the scores of two answers from a label, which names the better column or its suffix."""
    value = cells.required(name)
    word, suffixes = str(value).strip().lower(), [answer[-1] for answer in answers]
    if word in _TIES:
        return 0.0, 0.0
    if re.fullmatch(r"\d[.,]0+", word):
        word = word[0]
    for answer, suffix, scores in zip(answers, suffixes, (_PAIR, _PAIR[::-1]), strict=True):
        if word in (suffix, answer, f"model_{suffix}"):
            return scores
    if word.replace(",", ".") == f"{suffixes[0]}.5":
        return 0.0, 0.0
    choices = f"{' or '.join(suffixes)}, for `{'` or `'.join(answers)}`, or `tie`"
    problem = f"`{cells.label(name)}` is {value!r}. It must be {choices}."
    # Never skipped: if the labels count from another number, or have a sign, every 1 is read the wrong way.
    if re.match(r"[-\u2212]\d", word):
        fix = f"If a negative one prefers `{answers[0]}`, set `columns: {{overall_preference: {cells.label(name)}}}`."
        raise UserError(f"{cells.origin}: {problem} {fix}")
    if word.isdigit():
        raise UserError(f"{cells.origin}: {problem}")
    raise cells.bad(problem)
