"""What the answer checkers share: where a reply states its final answer, and which gold answers a cell holds.

A checker takes one answer from a reply, whatever the gold is. So listing many answers never earns a reward.
"""

import ast
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from rloom.data.detokenization import reply_of
from rloom.errors import UserError
from rloom.records import Content

_LONGEST_STATEMENT = 1000  # characters; it bounds the work that a degenerate reply can cause
_NEARBY = 40  # characters before or after a mark, in which words may qualify it

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +(?P<bare>[^\s$]+))")
_BETWEEN_BOXES = re.compile(r"(?:[\s,;$*]|\\[ ()\[\],;]|\\q?quad|\\text|[{}]|and|or|maybe|perhaps|\w ?=){0,40}")
_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_MARK = re.compile(
    r"(?P<hashes>#{4,})|(?P<label>^\W{0,4}A:)"
    r"|(?i:(?P<final>final\W{1,3})?\banswer\b[*_\" ]{0,4}"
    r"(?:(?P<colon>[:=]|$)|(?:to th\w+ \w+ )?(?:is|was|(?:would|should|must|will) be)\b|(?=[$\d])))",
    re.MULTILINE,
)
_BEFORE_STATEMENT = re.compile(r"(?:[\s:*_`]|(?<=\n)- ){0,40}")
_DISPLAY = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]", re.DOTALL)
_SENTENCE_END = re.compile(r"\n|。|(?<=[.!?])[*\"]{0,2} +(?![Oo]r\b|\\|[=$]\s)")
_NUMBER_FIRST = re.compile(r"[^\w\n]*(?:\\[a-z]+\W*)*\d")
_HEADING = re.compile(r"\W*\d+(?:(?:[.):]|\ufe0f?\u20e3)\**[ \t]+\**[^\W\d]|\.\d+[ \t]+[A-Z])")  # or a keycap emoji
_FIRST_STEP = re.compile(r"[\s:*#]*\n[\s*#]*(?i:step 1\b|1[.)]\** +\S)")
_INSTRUCTION = re.compile(r"(?i)\b(?:calculat|comput|determin|find|to get)(?:e|ing)? (?:the|our) \Z")
_SUPPOSITION = re.compile(r"(?i)(?:\b(?:if|whether|suppose|assume)|(?:n't|not) think)(?: that)? the (?:\w+ )?\Z")
_DENIAL = re.compile(r"(?i)\W*(?:no[,.!]|no wait|wait, no\b|oops|(?:that|this)? ?(?:is|'s) (?:wrong|incorrect))")
_PLACEHOLDER = re.compile(r"(?i)[ .\n]*|\W*(?:text\W+)?(?:your.)?(?:final.)?answer\W*")
_NUMBERING = re.compile(
    r"^[#* \t]{0,9}(?:(?i:step) \d+|\d+(?:\.\d+)*[.):](?=\**[ \t]+\S)|(?<=# )\d\.\d(?= [A-Z]))", re.MULTILINE
)
_RETRACTION = re.compile(r"(?i)\b(?:wait|actually|oops|mistake|wrong|incorrect|correction|sorry)\b")
_NEGATION = re.compile(r"(?i)(?:not|never)\b")
_NEXT_QUESTION = re.compile(r"^\W{0,4}(?:Q|Question|Problem|Human|User)(?: \d+)?[:\]]", re.MULTILINE)
_ASIDE = re.compile(r"(?i)\W*(?:(?:to |double.)?check|(?:to )?verify|verification|note|let me know)\b")
_CALCULATOR = re.compile(r"<<[^<>\n]*>>")  # GSM8K's own annotations
_MATH = re.compile(r"\d|[¼-¾⅐-⅞]")
# Letters that follow a digit or a brace are a product, as in `2pqr` and `\frac{mgh}{2}`. Chinese has short words.
_WORD = re.compile(r"(?<![\w{])[^\W\d_]{3,}|\b(?:is|[Ii]t|[Ss]o)\b|[\u4e00-\u9fff]")
_WORDS_OF_FORMULAS = ("and", "sqrt", "sin", "cos", "tan", "log", "exp", "abc", "xyz")

SMALL_NUMBERS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)


@dataclass(frozen=True)
class Statement:
    """The part of a reply that states its final answer."""

    text: str
    marked: bool  # or else it is the last sentence that may hold an answer
    boxed: bool = False  # the text is LaTeX, without delimiters


@dataclass(frozen=True)
class _Mark:
    start: int
    end: int
    statement: Statement
    strong: bool  # it says that the answer is final
    conditional: bool = False  # "the answer would be", which after another answer is about another case


def replies(completions: Sequence[Content], with_special_tokens: Sequence[str] | None) -> list[str]:
    """Return each completion's last message, without its reasoning."""
    found = []
    for completion, whole in zip(completions, with_special_tokens or [""] * len(completions), strict=True):
        if isinstance(completion, str):
            found.append(reply_of(completion, whole))
        else:
            text = completion[-1].get("content") or ""
            is_parsed = len(completion) > 1 or ("</think>" in whole and "</think>" not in text)  # as an episode's turn
            found.append(reply_of(text, None if is_parsed else whole))
    return found


def gold_answers(gold: Any) -> list[str]:
    """Return the answers that a cell accepts, as text. A list accepts any of its entries, and an empty cell none."""
    if isinstance(gold, np.ndarray | np.generic):
        gold = gold.tolist()
    if isinstance(gold, str) and re.match(r"""\s*[\[{]\s*\{?["']""", gold):  # as a CSV file holds a list or a mapping
        with suppress(ValueError, SyntaxError):
            gold = ast.literal_eval(re.sub(r"\b(null|true|false)\b", "None", gold.strip()))
    if isinstance(gold, Mapping):
        raise UserError(
            f"The gold answer is a mapping, with the keys {', '.join(map(str, gold))}. Name the one that holds the "
            "answer, as in `columns: {answer: reward_model.ground_truth}`."
        )
    if isinstance(gold, list | tuple):
        if gold and isinstance(gold[-1], Mapping) and {"role", "content"} <= set(gold[-1]):  # a conversation
            return gold_answers(gold[-1]["content"])
        return [text for entry in gold for text in gold_answers(entry)]
    if isinstance(gold, float):  # 15 digits leave out the noise of binary arithmetic
        return [repr(gold) if gold.is_integer() else f"{gold:.15g}"] if math.isfinite(gold) else []
    return [reply_of(str(gold))] if gold is not None and str(gold).strip() else []


def final_statement(reply: str, numeric: bool = True) -> Statement:
    """Find a reply's final answer. If that is `numeric`, a phrase such as "the answer is" counts only before a number.

    The last strong mark wins: a box, `<answer>`, `####` or "final answer". A weak one, such as "the answer is", wins
    where there is no strong one or where that has been taken back.
    """
    reply = _CALCULATOR.sub("", reply)
    marks = sorted([*_boxes(reply), *_tags(reply, numeric), *_phrases(reply, numeric)], key=lambda mark: mark.start)
    marks = [mark for mark in marks if not _DENIAL.match(reply, mark.end, mark.end + _NEARBY)]
    if not marks:
        return Statement(_last_sentence(reply, numeric), marked=False)
    # A base model goes on to make up the next question, and answers that too.
    question = _NEXT_QUESTION.search(reply, marks[0].end)
    last, *later = [mark for mark in marks if question is None or mark.start < question.start()]
    retraction = _RETRACTION.search(reply, last.end)
    for mark in later:
        if retraction and retraction.start() < last.end:
            retraction = _RETRACTION.search(reply, last.end)
        if mark.strong or not (last.strong or mark.conditional) or (retraction and retraction.start() < mark.start):
            last = mark
    return last.statement


def has_words(text: str) -> bool:
    """Whether a text is prose, and not a formula alone."""
    bare = re.sub(r"\\(?:text\w*|math\w+|mbox|operatorname|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+", " ", text)
    return any(word not in _WORDS_OF_FORMULAS for word in _WORD.findall(bare))


def _boxes(reply: str) -> Iterator[_Mark]:
    """Yield the boxes. Those that stand side by side are one answer of several parts."""
    start, end, parts = 0, 0, list[str]()
    for box in _BOX.finditer(reply):
        if box.start() < end:
            continue
        content, after = (box["bare"].rstrip(".,"), box.end()) if box["bare"] else _braced(reply, box.end())
        if _PLACEHOLDER.fullmatch(content):
            continue
        between = reply[end : box.start()]
        if parts and not _BETWEEN_BOXES.fullmatch(between):
            yield _Mark(start, end, _joined(parts), strong=True)
            parts = []
        start, end = start if parts else box.start(), after
        parts.append(re.sub(r"\\boxed(?=\{)", "", content.strip()))
    if parts:
        yield _Mark(start, end, _joined(parts), strong=True)


def _joined(parts: list[str]) -> Statement:
    return Statement(", ".join(dict.fromkeys(parts))[:_LONGEST_STATEMENT], marked=True, boxed=True)


def _braced(text: str, start: int) -> tuple[str, int]:
    """Return the text up to the brace that closes the one before `start`, and where it ends."""
    depth = 1
    for token in re.finditer(r"\\.|[{}]", text[start : start + _LONGEST_STATEMENT]):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return text[start : start + token.start()], start + token.end()
    return "?", min(len(text), start + _LONGEST_STATEMENT)  # cut off, so its digits so far are no answer


def _tags(reply: str, numeric: bool) -> Iterator[_Mark]:
    for tags in _TAGS.finditer(reply):
        if content := tags[1].strip(" .\n"):
            inner = final_statement(content, numeric)
            several_sentences = _SENTENCE_END.search(content) and not _DISPLAY.fullmatch(content)
            statement = inner if inner.marked or several_sentences else Statement(content[:_LONGEST_STATEMENT], True)
            yield _Mark(tags.end() - 1, tags.end(), statement, strong=True)  # at its end, after the marks within it


def _phrases(reply: str, numeric: bool) -> Iterator[_Mark]:
    first_digit, length = _MATH.search(reply), len(reply.rstrip())
    for mark in _MARK.finditer(reply):
        start = _BEFORE_STATEMENT.match(reply, mark.end()).end()  # type: ignore[union-attr]
        rest = reply[start : start + _LONGEST_STATEMENT]
        display = _DISPLAY.match(rest)
        text = (display[0] if display else _SENTENCE_END.split(rest, maxsplit=1)[0]).strip()
        is_last = start + len(text) >= length
        if _NEGATION.match(text) or not _may_be_an_answer(text, numeric):
            continue
        if mark["hashes"] and _is_heading(rest, start + len(rest.partition("\n")[0]) >= length, numeric):
            continue
        before = reply[max(0, mark.start() - _NEARBY) : mark.start()]
        if _SUPPOSITION.search(before):
            continue
        # "Step 3: Find the final answer" and an "Answer:" above a list both announce work.
        announces = _INSTRUCTION.search(before) and "\n" in reply[mark.end() : start]
        if not is_last and (announces or _FIRST_STEP.match(reply, mark.end(), start + _NEARBY)):
            continue
        # A label at the very start may stand before a whole solution.
        is_label = mark["label"] or mark["colon"] is not None
        opens = first_digit is None or first_digit.start() >= start
        if is_label and opens and not (is_last or mark["final"]) and _is_working(text):
            continue
        strong = bool(mark["hashes"] or mark["final"])
        yield _Mark(mark.start(), start + len(text), Statement(text, marked=True), strong, "would" in mark[0])


def _may_be_an_answer(text: str, numeric: bool) -> bool:
    if _MATH.search(text) or text.strip("*. ").lower() in SMALL_NUMBERS:
        return True
    return not numeric and ("$" in text or "\\" in text or 0 < len(text.split()) <= 3) and not text.endswith(":")


def _is_heading(rest: str, is_last_line: bool, numeric: bool) -> bool:
    """Whether `####` before this text is Markdown, as in "#### 2. Result" and "#### Step 2"."""
    line = rest.partition("\n")[0].strip()
    if _HEADING.match(line):
        return not (is_last_line and line.endswith((".", "!")))
    if _NUMBER_FIRST.match(line) or line.strip("*. ").lower() in SMALL_NUMBERS:
        return has_words(line) and bool(re.search(r"\n#### \**[A-Z]", rest))  # "#### 10% off", among other headings
    return numeric or not is_last_line or bool(_NUMBERING.match(line))


def _is_working(sentence: str) -> bool:
    """Whether a sentence is prose or a calculation, and not an answer alone."""
    return len(sentence.split()) > 3 and not _DISPLAY.match(sentence) and not re.fullmatch(r"\$[^$]+\$\.?", sentence)


def _last_sentence(reply: str, numeric: bool) -> str:
    """Return the last sentence that may hold an answer, without the numbers of steps and of a list's items."""
    if "\n" in reply.strip() or not _HEADING.match(reply) or reply.lstrip().startswith("#"):
        reply = _NUMBERING.sub("", reply)
    reply = _DISPLAY.sub(lambda display: " ".join(display[0].split()), reply[-10 * _LONGEST_STATEMENT :])
    sentences = [sentence.strip() for sentence in _SENTENCE_END.split(reply) if sentence.strip()]
    found = [text for text in sentences if _MATH.search(text) or (not numeric and re.search(r"[$\\]", text))]
    found = [text for text in found if not _ASIDE.match(text)] or found or sentences
    return found[-1][-_LONGEST_STATEMENT:] if found else ""
