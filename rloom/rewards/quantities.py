"""Reading the number that a statement gives, in prose or in LaTeX, as an exact value."""

import ast
import operator
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from rloom.rewards.answers import SMALL_NUMBERS, Statement

# Normalised text has these in place of a currency's sign, of Markdown's `**`, and of what is no number, such as pi.
_CURRENCY, _BOLD, _SYMBOL = "¤", "¦", "§"

_SCALES = {"hundred": 2, "thousand": 3, "k": 3, "million": 6, "billion": 9, "trillion": 12}
_SPELLED_OPERATORS = {"times": " * ", "plus": " + ", "minus": " - ", "divided by": " / "}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_DIGITS = r"(?:\d+(?:\.\d+)?|\.\d+)"

_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Signs, spaces and markup.
    ("[\N{MINUS SIGN}\N{EN DASH}]", "-"),
    (r"(?<=\d)\*\*(?=\d)", "^"),
    (r"\*\*", _BOLD),
    (r"\\! *|\\left|\\right(?![a-z])|\\displaystyle|\\[()\[\]]|`|(?<!\w)_+|_+(?!\w)", ""),
    (r"\\[,;: ]|\\q?quad|~|\s+", " "),
    (r"\\?\$|[€£¥₹]|\\(?:euro|pounds)\b|\b(?:USD|EUR|Rs\.?) ?(?=\d)", _CURRENCY),
    (rf"(?<=[\d}}%]){_CURRENCY}+", ""),
    (r"(\d*\.(\d*))\\(?:overline|bar) ?\{(\d+)\}", lambda m: f"({m[1]}0+{m[3]}/{'9' * len(m[3])}{'0' * len(m[2])})"),
    (r"\\(?:text\w*|math(?:rm|bf|it|sf)|mbox|boxed|underline)\s*\{([^{}]*)\}", r" \1 "),
    (r" +", " "),
    (r" ?(?:\\?%|per ?cent\b)", "%"),
    (r"\^ ?\{? ?\\circ ?\}?|°|\\degree", " degrees"),
    # Separators of thousands, and digits that belong to a word or a unit: 18,000, 1,00,000, H2O, m^2.
    (r"\{,\} ?", ","),
    (r"(?<![\d.,])\d{1,3}(?:(?:,\d\d)*(?:,\d{3})+|(?: \d{3})+)(?![\d/]|-[a-z])", lambda m: re.sub("[, ]", "", m[0])),
    (r"(?<=[a-zA-Z]) ?(?:\^ ?(?:\d|\{\d\})|[²³])|_\{?\d+\}?", ""),
    (r"(?<=\d):00\b|\b[Ss]tep \d+:", ""),
    # Arithmetic.
    (r"[⁰¹²³⁴-⁹⁻]+", lambda m: f"^({m[0].translate(_SUPERSCRIPTS)})"),
    (r"[¼-¾⅐-⅞]", lambda m: " " + unicodedata.normalize("NFKC", m[0]).replace("\N{FRACTION SLASH}", "/")),
    (r"\\[dtc]?frac ?(\d|\{[^{}]*\}) ?(\d|\{[^{}]*\})", r"\\frac(\1)(\2)"),
    (r"(?<![\d./])(\d+) ?\\frac\(\{?(\d+)\}?\)\(\{?(\d+)\}?\)", r"(\1+\2/\3)"),
    (r"\\frac\((\d|\{[^{}]*\})\)\((\d|\{[^{}]*\})\)", r"((\1)/(\2))"),
    (r"(?<![\d./])(\d+) +(\d+/\d+)", r"(\1+\2)"),
    (r"\^ ?\{([^{}]*)\}", r"^(\1)"),
    (r"[{}]", ""),
    (rf"\\times|\\cdot|[\N{{MULTIPLICATION SIGN}}·]|(?:(?<=[\d)]) ?x ?|(?<=[a-z]) x )(?=[\d({_CURRENCY}])", " * "),
    (r"(?<=\d) (times|plus|minus|divided by) (?=\d)", lambda m: _SPELLED_OPERATORS[m[1]]),
    (r"\\div|÷", "/"),
    (r"\\approx|≈|\bequals\b", "="),
    (r"(?<![\d)] )\b(?:negative|minus) (?=[\d¤])", "-"),
    (rf"{_CURRENCY}+ ?-|-{_CURRENCY}+", f"{_CURRENCY}-"),
    (rf"(?<=[-+*/(]) ?{_CURRENCY}+", " "),
    (rf"(?<=[\d)]){_CURRENCY}-|(?<=[\d)] ){_CURRENCY}-", "-"),
    (r"(?<![\w.])([a-zA-Z]+)\d+\b", r"\1"),
    (
        rf"(?i)({_DIGITS})(?: ?(hundred|thousand|[mb]illion|trillion)|(k))\b",
        lambda m: f"{m[1]}e{_SCALES[(m[2] or m[3]).lower()]}",
    ),
    (r"\b(?:sqrt|log|ln|exp|sin|cos|tan)(?= ?[\d(])|\b[a-zA-Z](?=\^)|(?<=\^)\(?[a-zA-Z]\b\)?", _SYMBOL),
    (r"\\[a-zA-Z]+|[π√∞±]|(?<=\d)[ixyzn]\b|(?<=\d):(?=\d)|(?<![\w'])[abcxyzn](?= ?[-+*/^] ?[\d(])", _SYMBOL),
    (r"(?<=[\d)] [-+*/] )[abcxyzn]\b(?! [a-z])|(?<=[\d)][+*^])[abcxyzn]\b", _SYMBOL),
]

_ATOM = rf"(?:{_DIGITS}(?:[eE][-+]?\d+)?%?|{_SYMBOL})"
# A minus sign counts unless it follows a digit or a letter, where it is a subtraction or a hyphen.
_TERM = rf"(?:(?<![\w)%])-)?(?:\( ?-?)*{_ATOM}(?: ?\))*%?"
_JOINT = rf"(?: *[-+*/^] *| ?(?=\(*{_SYMBOL})|(?<={_SYMBOL}) ?|(?=\())"
_EXPRESSION = re.compile(rf"{_TERM}(?:{_JOINT}{_TERM})*")

# In a formula, 11_2 is in base two, 2k is a product, and (12,102) is a pair.
_NOT_PLAIN = re.compile(r"_|(?<!\$)(?<![\d.])[\d.]+k\b|(?:[(\[]|\\\{)[^()]*\d,\d")

_FILLER = re.compile(r"(?i)(?:\W|about|approximately|around|roughly|exactly|just|simply|therefore|thus|indeed|\w ?=)*")
_NEW_CLAUSE = re.compile(r"[,;(]|\b(?:because|since|as|which|so|and|or|if|when|where|but|not|for)\b")
_LEADS_ON = re.compile(r"[=*+/]| - |\b(?:is|are|costs?|makes?|gives?|times|plus|minus|by) *$")
_ENDS_IN_AN_OPERATOR = re.compile(r"(?:[+*/^]| -) *$")
_NOT_THE_ANSWER = re.compile(r"(?i)(?:\bnot|n't|\bnot be|n't be|\bthan|instead of|\s[<>]|≠) *$")
_CIRCUMSTANCE = re.compile(
    r"(?i)\b(?:after|before|in|for|over|within|during|on|per|every|each|all|the|those|these|her|his|their|out of|"
    r"among|across|from|(?:the|her|his|their) (?:first|next|last|other)) $"
)
_EXPLANATION = re.compile(r"\(|(?<!and )\b(?:because|since)\b")
_NEW_RESULT = re.compile(r"[,;=]|\b(?:so|then|and then|leav\w+|giv\w+|mak(?:es|ing)|which|but|is|are|or|total)\b")
_PURPOSE = re.compile(
    r"(?i)(?: [a-z]+){0,4},?"
    r"(?:(?<!\bup)(?<!\bdown)(?<!\bha[sd])(?<!have)(?<!need)(?<!needs)(?<!going)(?<!able) to [a-z]+"
    r"| (?:after|before|by) \w+ing| including)(?: [a-z]+){0,2} $"
)
_OR = re.compile(r"(?i)\b(?:or|maybe|perhaps)\b(?: \w+){0,3} *$")
# What makes the number in a box one part of something else: 5!, 5 - k, 5/k, |-5|, or 5 hours 30 minutes.
_GOES_ON = re.compile(r"\)* ?(?:[!|]|[-+*/] ?\(*[a-zA-Z]\b(?! [a-z])|or (?:more|less|fewer))")
_NEXT_PART = re.compile(r"[^\w(=]*\w*[^\w(=]*")
_LIST = re.compile(r"[ ,;&]*(?:to |(?:\w+,? )?and )?")
_UNIT = re.compile(r" ?(?!or\b)([a-z]+)")

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}
_ROUNDING = Fraction(5, 10**7)  # at six decimals
_MOST_BITS = 4096  # of a power, which would otherwise take for ever


@dataclass(frozen=True)
class Quantity:
    """A number, which may be a percentage."""

    number: Fraction  # as written, so 50 for 50%
    percent: bool = False
    decimal: bool = False  # it is written with a point, so it may be rounded

    @property
    def value(self) -> Fraction:
        return self.number / 100 if self.percent else self.number

    def matches(self, gold: "Quantity") -> bool:
        """Whether this is the gold's value. 50% is both 0.5 and 50, and six decimals are enough for a fraction."""
        pairs = [(self.value, gold.value), *[(self.number, gold.number)] * (self.percent != gold.percent)]
        rounded = self.decimal or gold.decimal
        return any(
            abs(given - right) <= (min(abs(right) / 10**5, _ROUNDING) if rounded and right.denominator > 1 else 0)
            for given, right in pairs
        )


@dataclass(frozen=True)
class _Mention:
    """A number or an expression in a statement, with the text between it and its neighbours."""

    quantity: Quantity | None  # None if it is no number, as with 2x + 1
    before: str
    after: str
    is_bold: bool
    is_money: bool


def plain_quantity(text: str) -> Quantity | None:
    """Return the value of a text that is a number or arithmetic on numbers, and nothing else."""
    expression = _normalised(text).strip(f"{_CURRENCY}{_BOLD} ").removesuffix(".")
    return _evaluated(expression) if _EXPRESSION.fullmatch(expression) and not _NOT_PLAIN.search(text) else None


def quantity_in(statement: Statement) -> Quantity | None:
    """Return the one number that a statement gives as its answer. None if it gives none, or offers several."""
    if (word := statement.text.strip("*. ").lower()) in SMALL_NUMBERS:
        return Quantity(Fraction(SMALL_NUMBERS.index(word)))
    text = _normalised(re.sub(r"^- +", "-", statement.text) if statement.boxed else statement.text)
    if not statement.marked:
        text = re.sub(r"(?<=\d)-(?=\d)", " to ", text)  # in prose that is a score, a range or a date
    mentions = _mentions(text)
    if not mentions:
        return None
    leads = statement.marked and _FILLER.fullmatch(mentions[0].before) is not None
    place = _end_of_calculation(mentions) if leads else _answer_in_prose(mentions)
    if place is None or _is_hedged(mentions, place, leads):
        return None
    answer = mentions[place]
    if statement.boxed and leads and _is_one_part(mentions[place:]):
        return None
    unfinished = _ENDS_IN_AN_OPERATOR.search(answer.before if place else "") or answer.after.strip() in ("=", "+", "/")
    return None if unfinished or _NOT_THE_ANSWER.search(answer.before) else answer.quantity


def _end_of_calculation(mentions: list[_Mention]) -> int:
    """Return the place of the first number, or of the result if it starts a calculation, as in "6 * 3 = 18"."""
    place = 0
    while place + 1 < len(mentions):
        gap = mentions[place].after
        if _NEW_CLAUSE.search(gap) or not _LEADS_ON.search(gap) or (re.search(r"/\w", gap) and "=" not in gap):
            break
        place += 1
    return place


def _answer_in_prose(mentions: list[_Mention]) -> int | None:
    """Return the place of a sentence's last number, passing over those that only explain it or say when it holds."""
    places = [place for place, mention in enumerate(mentions) if not _NOT_THE_ANSWER.search(mention.before)]
    explanation = next((place for place in places[1:] if _explains(mentions[place:])), len(mentions))
    preferences: list[Callable[[int], Any]] = [
        lambda place: mentions[place].is_bold,
        lambda place: place < explanation,
        lambda place: not _follows_a_result(mentions[: place + 1]),
        lambda place: not (place and _gives_a_purpose(mentions[place:])),
        lambda place: mentions[place].is_money or not _CIRCUMSTANCE.search(mentions[place].before),
    ]
    for preference in preferences:
        places = list(filter(preference, places)) or places
    return places[-1] if places else None


def _follows_a_result(mentions: list[_Mention]) -> bool:
    """Whether the last number only describes a result before it, as in "120 / 24 = 5 hours to read 120 pages"."""
    clause = next((mention for mention in reversed(mentions) if _NEW_RESULT.search(mention.before)), mentions[-1])
    return clause is not mentions[-1] and clause.before.rstrip().endswith("=")


def _gives_a_purpose(mentions: list[_Mention]) -> bool:
    """Whether the sentence only goes on with a phrase such as "to build 3 walls" or "after selling 8"."""
    first, *others = mentions
    return bool(_PURPOSE.fullmatch(first.before)) and not any(_NEW_RESULT.search(other.before) for other in others)


def _is_one_part(mentions: list[_Mention]) -> bool:
    """Whether the number that a box starts with is only a part of what it holds."""
    first, *others = mentions
    if others and _NEXT_PART.fullmatch(first.after) and not _OR.search(first.after):
        return True
    return not first.is_money and bool(_GOES_ON.match(first.after))


def _explains(mentions: list[_Mention]) -> bool:
    """Whether the rest of a sentence is a reason, or stands in brackets."""
    start = _EXPLANATION.search(mentions[0].before)
    if start is None or start[0] != "(":
        return start is not None
    return ")" not in mentions[0].before and not any(")" in mention.after for mention in mentions[:-1])


def _is_hedged(mentions: list[_Mention], place: int, leads: bool) -> bool:
    """Whether a neighbour is offered as another answer, and not as the same one in other terms."""
    for first in range(max(0, place - 1), min(place + 1, len(mentions) - 1)):
        left, right = mentions[first : first + 2]
        if left.quantity and right.quantity and left.quantity.matches(right.quantity):
            continue
        gap, units = left.after, [_UNIT.match(mention.after) for mention in (left, right)]
        if _OR.search(gap):
            if not (units[0] and ((units[1] is None and right.is_money) or (units[1] and units[0][1] != units[1][1]))):
                return True
        elif _LIST.fullmatch(gap) and (leads or not gap.strip() or re.search(r"between $|^, $", left.before)):
            return True
    return False


def _normalised(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _mentions(text: str) -> list[_Mention]:
    spans = []
    for match in _EXPRESSION.finditer(text):
        start, end = match.span()
        # Brackets around the whole, or that close elsewhere, belong to the sentence.
        while text[start] == "(" and text.count("(", start, end) > text.count(")", start, end):
            start += 1
        while text[end - 1] in " )" and text.count("(", start, end) < text.count(")", start, end):
            end -= 1
        if re.fullmatch(r"\([^()]*\)", text[start:end]):
            start, end = start + 1, end - 1
        if re.search(r"\d", match[0]) or text[:start].rstrip().endswith(("=", ",")):
            spans.append((start, end))
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    gaps = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    words = [re.sub(" +", " ", re.sub(f"[{_CURRENCY}{_BOLD}]", "", gap)) for gap in gaps]
    return [
        _Mention(
            _evaluated(text[start:end]),
            words[number],
            words[number + 1],
            is_bold=text.count(_BOLD, 0, start) % 2 == 1,
            is_money=gaps[number].endswith(_CURRENCY) or words[number + 1].startswith((" dollar", " cent")),
        )
        for number, (start, end) in enumerate(spans)
    ]


def _evaluated(expression: str) -> Quantity | None:
    """Return the exact value of an arithmetic expression, or None if it has none."""
    percent = expression.count("%") == 1 and expression.endswith("%") and "*" not in expression
    numbers: list[str] = []

    def named(number: re.Match[str]) -> str:  # Python would round a decimal, and refuse a leading zero
        numbers.append(number[0])
        return f"n{len(numbers) - 1}"

    def value(node: ast.expr) -> Fraction:
        if isinstance(node, ast.Name):
            number = numbers[int(node.id[1:])]
            if len(number.lower().partition("e")[2].lstrip("+-")) > 3:
                raise OverflowError
            return Fraction(number.rstrip("%")) / (100 if number.endswith("%") else 1)
        if isinstance(node, ast.UnaryOp):
            return -value(node.operand) if isinstance(node.op, ast.USub) else value(node.operand)
        if isinstance(node, ast.Call):  # 3(4 + 2)
            [factor] = node.args
            return value(node.func) * value(factor)
        if not isinstance(node, ast.BinOp):
            raise ValueError
        left, right = value(node.left), value(node.right)
        bits = max(left.numerator.bit_length(), left.denominator.bit_length())
        if isinstance(node.op, ast.Pow) and (right.denominator > 1 or bits * abs(right) > _MOST_BITS):
            raise OverflowError
        return _OPERATORS[type(node.op)](left, right)

    try:
        source = re.sub(rf"{_DIGITS}(?:[eE][-+]?\d+)?%?", named, expression.removesuffix("%" * percent)).replace(
            "^", "**"
        )
        return Quantity(value(ast.parse(source.strip(), mode="eval").body), percent, "." in expression)
    except (SyntaxError, ValueError, ArithmeticError, LookupError, RecursionError):
        return None
