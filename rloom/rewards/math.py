"""An answer checker for mathematics, on math-verify: `reward_funcs: [rloom.rewards.math:math_reward]`."""

import logging
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

from rloom.errors import UserError
from rloom.installation import require
from rloom.records import Content
from rloom.rewards.answers import SMALL_NUMBERS, Statement, final_statement, gold_answers, has_words, replies
from rloom.rewards.math_process import MathProcess
from rloom.rewards.quantities import Quantity, plain_quantity, quantity_in

log = logging.getLogger(__name__)

# A dollar sign before a digit closes no formula, so "$5 and $6" are prices.
_FORMULA = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$((?:\\.|[^$\\])+)\$(?!\d)", re.DOTALL)
_BETWEEN_FORMULAS = re.compile(r"[ ,;]*(?:and|or)?[ ,]*")
_CONJUNCTION = re.compile(r",? ?(?:\\(?:text\w*|mbox) ?\{[ ,]*(?:and|or) *\}|\b(?:and|or)\b)")
# A number with words before it or a unit after it. A lone letter is a variable, unless it is ` m`.
_MEASURE = re.compile(
    r"(?:\\text\w*\{(?:[a-zA-Z]+ [a-zA-Z :]*|\([A-E]\) ?)\}|\\approx)?(?P<number>.+?)"
    r"(?:(?:\\text\{ [a-zA-Z /.]+\}| (?:[kcm]?m|[km]g|ft|mph|k?m/[hs]|[a-z]{4,}))(?:\^\{?\d\}?)?)?"
)
# A unit after any formula.
_UNIT = re.compile(
    r"(?<=[\w})])(?:\\[ ,;]|[ ~])*(?:\\(?:text|textrm|mbox) ?\{[a-zA-Z /.]+\}|\\mathrm\{[ ~]*(?:[a-zA-Z /]{2,}|[mgs])\}"
    r"| (?:[kcm]m|kg|ft|units|degrees))(?:\^\{?\d\}?)?$"
)
_SYMBOLIC = re.compile(r"[\\^√π]")

Answer = Quantity | str  # a number, or else LaTeX

_PROCESS = MathProcess()


def math_reward(
    completions: Sequence[Content],
    answer: Sequence[Any] | None = None,
    solution: Sequence[Any] | None = None,
    completions_with_special_tokens: Sequence[str] | None = None,
    log_metric: Callable[[str, float], None] | None = None,
    **_: Any,
) -> list[float | None]:
    """1 if the completion's final answer equals the gold, else 0. None if the row has no gold answer.

    The gold is in the `answer` column or, where that is absent or empty, in `solution`.
    """
    columns = {name: cells for name, cells in (("answer", answer), ("solution", solution)) if cells is not None}
    _check_setup(list(columns))
    rewards, timeouts = list[float | None](), 0
    for reply, *cells in zip(replies(completions, completions_with_special_tokens), *columns.values(), strict=True):
        texts = next(filter(None, map(gold_answers, cells)), [])
        golds = list(filter(None, map(_gold, texts)))
        verdicts = [_equal(gold, _final_answer(reply, isinstance(gold, Quantity))) for gold in golds]
        rewards.append(float(any(verdicts)) if golds else None)
        timeouts += None in verdicts
    if timeouts:
        log.warning("`math_reward` ran out of time on %d answers, which score 0.", timeouts)
    if log_metric is not None and rewards:
        log_metric("math_reward/timed_out", timeouts / len(rewards))
    return rewards


def _check_setup(columns: Sequence[str]) -> None:
    require("math", "The reward `math_reward`")
    if not {"answer", "solution"} & set(columns):
        raise UserError(
            "The reward `math_reward` needs a gold answer, in the column `answer` or `solution`. Map a column to it: "
            "`columns: {answer: NAME}`."
        )


math_reward.check_setup = _check_setup  # type: ignore[attr-defined]


def _gold(text: str) -> Answer | None:
    """Read a gold answer, which may be a whole solution, or LaTeX without delimiters."""
    statement = final_statement(text, numeric=False)
    if not (statement.marked or has_words(text) or _FORMULA.search(text)):
        return _formula(text)
    return _answer_in(statement)


def _final_answer(reply: str, numeric: bool) -> Answer | None:
    return _answer_in(final_statement(reply, numeric))


def _answer_in(statement: Statement) -> Answer | None:
    if statement.boxed:
        return _formula(statement.text)
    text = re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])", "", statement.text).strip().rstrip(".")  # bold, and not a power
    if number := plain_quantity(text.removesuffix("!")):
        return number
    if runs := _runs_of_formulas(text):
        formula = runs[0 if statement.marked and _FORMULA.match(text) else -1]
        if not has_words(text) or _SYMBOLIC.search(formula) or (number := quantity_in(statement)) is None:
            return _formula(formula)
        return number if re.search(r"\d", _FORMULA.sub("", text)) else _formula(formula)
    if not (has_words(text) or re.search(r"\$\d", text)):
        return _formula(text)
    if re.search(r"\d", text) or text.lower() in SMALL_NUMBERS:
        return quantity_in(statement)
    return rf"\text{{{text}}}" if len(text.split()) <= 3 else None


def _runs_of_formulas(text: str) -> list[str]:
    """Return the formulas of a sentence. Those that stand side by side are one answer of several parts."""
    runs, end = list[str](), 0
    for match in _FORMULA.finditer(text):
        formula = next(filter(None, match.groups())).strip()
        if has_words(formula):  # the text between two prices
            continue
        if runs and _BETWEEN_FORMULAS.fullmatch(text[end : match.start()]):
            formula = f"{runs.pop()}, {formula}"
        runs.append(formula)
        end = match.end()
    return runs


def _formula(latex: str) -> Answer | None:
    if number := plain_quantity(latex):
        return number
    if (measure := _MEASURE.fullmatch(latex)) and plain_quantity(measure["number"]):
        return quantity_in(Statement(latex, marked=True, boxed=True))
    if not re.fullmatch(r"\\text\w*\{[^{}]*\}", latex):  # math-verify would read `\text{ or }` as a variable
        latex = _UNIT.sub("", _CONJUNCTION.sub(",", latex).strip())
    return latex or None


def _equal(gold: Answer, given: Answer | None) -> bool | None:
    """Compare two answers. None if that ran out of time. Two plain numbers need no SymPy, and take no time."""
    if given is None:
        return False
    if isinstance(gold, Quantity) and isinstance(given, Quantity):
        return given.matches(gold)
    return gold == given or _verified(_as_latex(gold), _as_latex(given))


@lru_cache(maxsize=4096)  # a group's completions often agree
def _verified(gold: str, answer: str) -> bool | None:
    return _PROCESS.equal(gold, answer)


def _as_latex(answer: Answer) -> str:
    if isinstance(answer, str):
        return answer
    top, bottom = answer.number.as_integer_ratio()
    is_decimal = answer.decimal and bottom > 1  # only there does math-verify allow for rounding
    text = f"{Decimal(top) / bottom:f}" if is_decimal else str(top) if bottom == 1 else rf"\frac{{{top}}}{{{bottom}}}"
    return text + r"\%" * answer.percent
