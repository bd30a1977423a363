"""The layouts of prompts and of preferences.

Each is a function that looks at the columns and, if it fits, says how to read. A layout's `read` gives an `Example`, or
raises `BadRow`.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rloom.data.cells import Cells
from rloom.data.context import PROMPT_COLUMNS, Context, before_the_answer
from rloom.errors import UserError
from rloom.records import Content, Example, TokenIds
from rloom.text.dialogue import is_blank, shared_start

SEPARATOR = "<sep>"
_PAIR = (1.0, 0.0)
CANDIDATE = re.compile(
    r"(?!.*(_id|_idx|_index|_type|_name|_count|_size|_rate|_weight|score|reward|source|model|rationale)s?$)"
    r"(sample_|ans_|gpt4)"
)
_TIES = {"tie", "tie (bothbad)", "equal", "same", "both", "neither", "draw"}


@dataclass(frozen=True)
class Header:
    names: Collection[str]  # as rloom calls them
    mapped: Collection[str]  # those that `columns` names

    def first(self, *wanted: str) -> str | None:
        """A column that the user named goes before the others."""
        return min((name for name in wanted if name in self.names), key=lambda n: n not in self.mapped, default=None)

    def context(self, *wanted: str) -> Context:
        column = self.first(*wanted or PROMPT_COLUMNS)
        return Context("instruction" if column == "input" and "instruction" in self.names else column, self.names)


@dataclass(frozen=True)
class Layout:
    name: str
    columns: Sequence[str | None]  # those that it reads, if they are there
    read: Callable[[Cells], Example]
    grouped: bool = False  # rows with the same prompt belong together
    rivals: Sequence[str] = ()  # columns that it does not read, though they might be the response


def prompts(header: Header) -> Layout | None:
    names = [name for name in ("prompt", "messages") if name in header.names]
    names = [name for name in names if name in header.mapped] or names
    context = header.context()

    def read(cells: Cells) -> Example:
        name = next((name for name in names if cells.get(name) is not None), None)
        if name is None and not any(map(cells.has, names)):
            cells.required(names[0])
        prompt = before_the_answer(cells.conversation(name)) if name == "messages" else name and cells.content(name)
        return Example(cells.origin, context.introduced(cells, prompt) if prompt and not is_blank(prompt) else "")

    return Layout("prompts", ["system", "history", *names], read) if names else None


def tokenised_pairs(header: Header) -> Layout | None:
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
                np.array_equal(own[: len(start) - 1], start[:-1]) and len(own) > len(start) > 1 for own in tokens
            ):
                tokens = [np.concatenate([start, own]) for own in tokens]
        return _weighted(cells, Example(cells.origin, "", (), _PAIR, token_ids=tokens))

    return (
        Layout("pre-tokenised pairs", [prompt, prompt_mask, *ids, *masks, "margin", "type"], read) if all(ids) else None
    )


def pairs(header: Header) -> Layout | None:
    if not {"chosen", "rejected"} <= set(header.names):
        return None
    context = header.context()
    kinds = {None: "pairs of whole texts", "conversations": "ShareGPT pairs", "instruction": "Alpaca pairs"}

    def read(cells: Cells) -> Example:
        return _ranked(cells, context, [cells.content("chosen"), cells.content("rejected")], _PAIR)

    return Layout(kinds.get(context.column, "pairs"), [*context.columns, "chosen", "rejected", "margin", "type"], read)


def labelled_pairs(header: Header) -> Layout | None:
    stems, suffixes = ("response", "output", "answer", "completion", "summary"), ("01", "12", "ab")
    options = ([f"{stem}_{suffix}" for suffix in both] for stem in stems for both in suffixes)
    answers = next((names for names in options if all(name in header.names for name in names)), None)
    label = header.first("better_response_id", "label", "preference", "winner", "choice")
    if answers is None or label is None:
        return None
    context = header.context()

    def read(cells: Cells) -> Example:
        scores = _scores_by_label(cells, label, answers)
        return _ranked(cells, context, [cells.content(name) for name in answers], scores)

    return Layout("two answers and a label", [*context.columns, *answers, label, "margin", "type"], read)


def scored_lists(header: Header) -> Layout | None:
    texts, scores = header.first("text", "responses"), header.first("scores", "score")
    if texts is None or scores is None:
        return None
    context = header.context()

    def read(cells: Cells) -> Example:
        responses, values = cells.texts(texts), cells.numbers(scores)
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
        return _weighted(cells, Example(cells.origin, responses[0][:end], answers, values))

    return Layout("scored lists", [*context.columns, texts, scores, "margin", "type"], read)


def scored_responses(header: Header) -> Layout | None:
    context = header.context()
    response, score = header.first("response", "completion", "output", "answer"), header.first("score", "reward")
    if context.column is None or response is None or score is None:
        return None

    def read(cells: Cells) -> Example:
        return Example(cells.origin, context.prompt(cells), [cells.content(response)], [cells.number(score)])

    return Layout("one scored response per row", [*context.columns, response, score], read, grouped=True)


def candidates(header: Header) -> Layout | None:
    """Without a gold `answer` they have no order. With one, it goes above each of them, as in APO."""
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
WITH_PROMPTS: tuple[Recogniser, ...] = (pairs, labelled_pairs, prompts, scored_responses, scored_lists, candidates)


def _ranked(cells: Cells, context: Context, responses: Sequence[Content], scores: Sequence[float]) -> Example:
    return _weighted(cells, Example(cells.origin, *context.with_responses(cells, responses), scores))


def _weighted(cells: Cells, example: Example) -> Example:
    if not (cells.has("margin") or cells.has("type")):
        return example
    margin = cells.number("margin") if cells.filled("margin") else 0.0
    return replace(example, margin=margin, apo=str(cells.get("type")).strip().lower() == "apo")


def _scores_by_label(cells: Cells, name: str, answers: list[str]) -> tuple[float, float]:
    """The label names the better column, or its suffix."""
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
    problem = f"`{name}` is {value!r}. It must be {' or '.join(suffixes)}, for `{'` or `'.join(answers)}`, or `tie`."
    if word in ("0", "2"):  # never skipped: if the labels count from another number, every 1 is read the wrong way
        raise UserError(f"{cells.origin}: {problem}")
    raise cells.bad(problem)
