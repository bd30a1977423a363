"""A tool and an environment to start from: a calculator, and a game of several turns."""

import ast
import operator
import random
import re
from fractions import Fraction
from typing import Any

from rloom.records import Message

_OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow},
    **{ast.USub: operator.neg, ast.UAdd: operator.pos},
}
_MOST_BITS = 3000  # of a power
_ROOMS = "attic bakery bedroom cellar chapel garage garden kitchen library office stable studio".split()  # noqa: SIM905
_NOTES = (
    "The key is not in the {wrong}. Try the {right}.",
    "Look in the {right}, and forget the {wrong}.",
    "The {wrong} is locked, so search the {right}.",
    "Try the {right} next. The {wrong} is empty.",
)


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and brackets, such as (12.5 + 3) * 4.
    """
    try:
        value = _value(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    except SyntaxError:
        raise ValueError("That is no arithmetic expression.") from None
    except ZeroDivisionError:
        raise ValueError("It divides by zero.") from None
    return str(value.numerator) if value.denominator == 1 else f"{float(value):.12g}"


def _value(node: ast.expr) -> Fraction:
    """Work out a parsed expression, in fractions, so that 0.1 + 0.2 is 0.3. Nothing in it is ever run as code."""
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            return Fraction(str(number))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            first, second = _value(left), _value(right)
            bits = max(abs(first.numerator), first.denominator).bit_length()
            if isinstance(operation, ast.Pow) and bits * abs(second) > _MOST_BITS:
                raise ValueError("The power is too large.")
            if isinstance(result := _OPERATORS[type(operation)](first, second), complex):
                raise ValueError("The result is no real number.")
            return Fraction(result)
    raise ValueError("Use only numbers, + - * / // % ** and brackets.")


class TreasureHunt:
    """A game in which each room has a note that names the next. A wrong room loses it, and the last one has the key.

    A policy reads each note only once it has named the right room, so no prompt gives the way away.
    """

    def reset(self, seed: int, rooms: int | None = None) -> str:
        self._random = random.Random(int(seed))
        self.trail, self.reached = self._random.sample(_ROOMS, int(rooms or 3)), 0
        return self._note()

    def respond(self, messages: list[Message]) -> str | None:
        named = {word for word in re.findall("[a-z]+", messages[-1]["content"].lower()) if word in _ROOMS}
        if named != {self.trail[self.reached]}:
            return None
        self.reached += 1
        return self._note() if self.reached < len(self.trail) else None

    def get_reward(self) -> float:
        return float(self.reached == len(self.trail))

    def _note(self) -> str:
        right = self.trail[self.reached]
        wrong = self._random.choice([room for room in _ROOMS if room != right])
        return f"A note says: {self._random.choice(_NOTES).format(right=right, wrong=wrong)} Where do you go?"


def progress(environments: list[TreasureHunt], **_: Any) -> list[float]:
    """A reward for `TreasureHunt`: the share of its trail that an episode has followed."""
    return [game.reached / len(game.trail) for game in environments]
