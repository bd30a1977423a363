"""The layouts that data sets come in. Each is a function that looks at the columns and, if it fits, says how to read.

A layout's `read` gives an `Example`, or raises `BadRow`.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rloom.data.cells import Cells
from rloom.errors import UserError
from rloom.records import Content, Example, TokenIds
from rloom.text.dialogue import as_conversation, is_transcript, shared_start, split_prompt

SEPARATOR = "<sep>"
_PAIR = (1.0, 0.0)
_PROMPTS = ("prompt", "query", "instruction", "question", "conversations", "messages", "input")
_TIES = {"tie", "tie (bothbad)", "equal", "same", "both", "neither", "draw"}


@dataclass(frozen=True)
class Header:
    names: Collection[str]  # as rloom calls them
    mapped: Collection[str]  # those that `columns` names

    def first(self, *wanted: str) -> str | None:
        """A column that the user named goes before the others."""
        return min((name for name in wanted if name in self.names), key=lambda n: n not in self.mapped, default=None)


@dataclass(frozen=True)
class Layout:
    name: str
    columns: Sequence[str | None]  # those that it reads, if they are there
    read: Callable[[Cells], Example]
    grouped: bool = False  # rows with the same prompt belong together


def prompts(header: Header) -> Layout | None:
    names = [name for name in ("prompt", "messages") if name in header.names]
    names = [name for name in names if name in header.mapped] or names

    def read(cells: Cells) -> Example:
        name = next((name for name in names if cells.get(name) is not None), None)
        if name is None and not any(map(cells.has, names)):
            cells.required(names[0])
        if name != "messages":
            return Example(cells.origin, cells.content(name) if name else "")
        messages = cells.conversation(name)
        return Example(cells.origin, messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages)

    return Layout("prompts", names, read) if names else None


def tokenised_pairs(header: Header) -> Layout | None:
    sides = ("chosen", "rejected")
    ids = [header.first(f"input_ids_{side}", f"{side}_input_ids", f"{side}_ids") or "" for side in sides]
    masks = [header.first(f"attention_mask_{side}", f"{side}_attention_mask") for side in sides]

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
        return _weighted(cells, Example(cells.origin, "", (), _PAIR, token_ids=tokens))

    return Layout("pre-tokenised pairs", [*ids, *masks, "margin", "type"], read) if all(ids) else None


def pairs(header: Header) -> Layout | None:
    if not {"chosen", "rejected"} <= set(header.names):
        return None
    prompt = header.first(*_PROMPTS)
    kinds = {None: "pairs of whole texts", "conversations": "ShareGPT pairs", "instruction": "Alpaca pairs"}

    def read(cells: Cells) -> Example:
        return _ranked(cells, prompt, [cells.content("chosen"), cells.content("rejected")], _PAIR)

    return Layout(kinds.get(prompt, "pairs"), [*_context(prompt), "chosen", "rejected", "margin", "type"], read)


def labelled_pairs(header: Header) -> Layout | None:
    stems, suffixes = ("response", "output", "answer", "completion", "summary"), ("01", "12", "ab")
    options = ([f"{stem}_{suffix}" for suffix in both] for stem in stems for both in suffixes)
    answers = next((names for names in options if all(name in header.names for name in names)), None)
    label = header.first("better_response_id", "label", "preference", "winner", "choice")
    if answers is None or label is None:
        return None
    prompt = header.first(*_PROMPTS)

    def read(cells: Cells) -> Example:
        scores = _scores_by_label(cells, label, answers)
        return _ranked(cells, prompt, [cells.content(name) for name in answers], scores)

    return Layout("two answers and a label", [*_context(prompt), *answers, label, "margin", "type"], read)


def scored_lists(header: Header) -> Layout | None:
    texts, scores = header.first("text", "responses"), header.first("scores", "score")
    if texts is None or scores is None:
        return None
    prompt = header.first(*_PROMPTS) if texts == "responses" or "prompt" in header.mapped else None

    def read(cells: Cells) -> Example:
        responses, values = cells.texts(texts), cells.numbers(scores)
        if len(responses) != len(values):
            raise cells.bad(f"`{texts}` has {len(responses)} entries, but `{scores}` has {len(values)}.")
        if prompt or not any(SEPARATOR in text for text in responses):
            return _ranked(cells, prompt, responses, values)
        end = shared_start(responses).rfind(SEPARATOR)
        if end < 0:
            raise cells.bad(f"the entries of `{texts}` do not all start with the same query and {SEPARATOR}.")
        answers = [text[end + len(SEPARATOR) :] for text in responses]
        return _weighted(cells, Example(cells.origin, responses[0][:end], answers, values))

    return Layout("scored lists", [*_context(prompt), texts, scores, "margin", "type"], read)


def scored_responses(header: Header) -> Layout | None:
    prompt = header.first(*_PROMPTS)
    response, score = header.first("response", "completion", "output", "answer"), header.first("score", "reward")
    if prompt is None or response is None or score is None:
        return None

    def read(cells: Cells) -> Example:
        return Example(cells.origin, _prompt(cells, prompt), [cells.content(response)], [cells.number(score)])

    return Layout("one scored response per row", [*_context(prompt), response, score], read, grouped=True)


def candidates(header: Header) -> Layout | None:
    """Without a gold `answer` they have no order. With one, it goes above each of them, as in APO."""
    prompt = header.first("query", "instruction", "prompt")
    names = [name for name in header.names if re.match(r"sample_|ans_|gpt4", name) and not name.endswith("_id")]
    if prompt is None or not names:
        return None
    gold = header.first("answer")

    def read(cells: Cells) -> Example:
        answers = [cells.content(name) for name in names if cells.filled(name)]
        if gold is None:
            return Example(cells.origin, _prompt(cells, prompt), answers)
        scores = [1.0] + [0.0] * len(answers)
        return Example(cells.origin, _prompt(cells, prompt), [cells.content(gold), *answers], scores, apo=True)

    name = "candidates, ranked below their gold answer as `type: apo`" if gold else "candidates"
    return Layout(name, [*_context(prompt), *names, gold], read)


Recogniser = Callable[[Header], Layout | None]
WITH_RESPONSES: tuple[Recogniser, ...] = (
    tokenised_pairs,
    pairs,
    labelled_pairs,
    scored_responses,
    scored_lists,
    candidates,
)
WITH_PROMPTS: tuple[Recogniser, ...] = (prompts, *WITH_RESPONSES[1:])


def _context(prompt: str | None) -> list[str | None]:
    """The columns that make up the prompt."""
    return ["system", "history", prompt, "input" if prompt == "instruction" else None] if prompt else []


def _prompt(cells: Cells, name: str) -> Content:
    prompt = cells.conversation(name) if name in ("conversations", "messages") else cells.content(name)
    if name == "instruction" and isinstance(prompt, str):
        prompt = as_conversation(prompt + "\n\n" + cells.text("input") if cells.filled("input") else prompt)
    earlier = [{"role": "system", "content": cells.text("system")}] if cells.filled("system") else []
    for exchange in cells.items("history") if cells.filled("history") else []:
        if not (isinstance(exchange, list) and [type(turn) for turn in exchange] == [str, str]):
            raise cells.bad("`history` must list pairs of texts: a user's turn and the answer to it.")
        earlier += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
    return earlier + as_conversation(prompt) if earlier else prompt


def _ranked(cells: Cells, column: str | None, responses: Sequence[Any], scores: Sequence[float]) -> Example:
    if len({isinstance(response, str) for response in responses}) > 1:
        raise cells.bad("one response is text and another is a conversation.")
    if any(response == [] for response in responses):
        raise cells.bad("a response is a conversation without messages.")
    column = column or ("prompt" if cells.filled("prompt") else None)  # perhaps the first rows had none
    prompt = _prompt(cells, column) if column else ""
    if responses and (not prompt or all(_repeats(prompt, response) for response in responses)):
        system = [] if isinstance(prompt, str) else [turn for turn in prompt if turn["role"] == "system"]
        prompt, responses = split_prompt(responses)
        if system and isinstance(prompt, list) and not any(turn["role"] == "system" for turn in prompt):
            prompt = system + prompt
    return _weighted(cells, Example(cells.origin, prompt, responses, scores))


def _repeats(prompt: Content, response: Content) -> bool:
    """Whether the response is a whole conversation, with the prompt in it again."""
    if isinstance(response, str):
        return isinstance(prompt, str) and is_transcript(response) and response.startswith(prompt)
    if isinstance(prompt, str):
        return response[0]["role"] != "assistant"
    spoken = [[turn for turn in turns if turn["role"] != "system"] for turns in (prompt, response)]
    return (bool(spoken[0]) and spoken[1][: len(spoken[0])] == spoken[0]) or response[0]["role"] == "system"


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
