from functools import partial

import pytest

from rloom.config.generation import ToolSettings
from rloom.data.rows import BadRow
from rloom.episodes.examples import TreasureHunt, calculator
from rloom.episodes.toolbox import Toolbox
from rloom.errors import UserError
from rloom.records import Example
from tests.agent_tools import Counter, Parrot, add, dawdle

PROMPT = [{"role": "user", "content": "Hi."}]


def offered(toolbox, variables=None, **columns):
    example = toolbox.with_tools(Example("row 1", PROMPT, variables=variables or {}, columns=columns))
    return [schema["function"]["name"] for schema in example.variables.get("tools", ())]


@pytest.mark.parametrize(
    ("cell", "names"),
    [
        *((cell, ["add", "dawdle"]) for cell in (None, "", float("nan"), ["dawdle", "add"], "add, dawdle")),
        *((cell, ["add"]) for cell in ("add", ["add"], '["add"]', "['add']")),
        *((cell, []) for cell in ([], "[]")),
    ],
)
def test_a_tools_column_chooses_by_name(cell, names):
    assert offered(Toolbox.of(ToolSettings(tools=[add, dawdle])), tools=cell) == names


def test_a_tools_column_chooses_by_schema_and_cannot_name_a_stranger():
    toolbox = Toolbox.of(ToolSettings(tools=[add, dawdle]))
    assert offered(toolbox, {"tools": [{"type": "function", "function": {"name": "add"}}]}) == ["add"]
    with pytest.raises(BadRow, match=r"row 1.*'ad', which is no tool.*add"):
        offered(toolbox, tools=["ad"])


def test_an_environment_column_chooses_among_several():
    toolbox = Toolbox.of(ToolSettings(tools=[add], environment_factory={"count": partial(Counter), "talk": Parrot}))
    assert [offered(toolbox, environment=name) for name in ("count", " talk ")] == [["add", "step"], ["add"]]
    assert toolbox.reward_names == ["Counter"]
    with pytest.raises(BadRow, match="`environment` is None, not one of count, talk"):
        offered(toolbox)


def test_what_cannot_be_a_tool_or_an_environment_is_refused_with_the_fix():
    def bare(x):
        return x

    class Chatty(Parrot):
        def helper(self, x):
            return x

    for settings, message in [
        ({"tools": [bare]}, "`bare` needs a type hint"),
        ({"tools": [add, add]}, "Two tools are called `add`"),
        ({"environment_factory": Chatty}, "`helper`.*starts with `_`"),
        ({"environment_factory": dict}, "needs a method `reset"),
    ]:
        with pytest.raises(UserError, match=message):
            Toolbox.of(ToolSettings(**settings))
    with pytest.raises(UserError, match=r"columns: \{instruction"):
        Toolbox.of(ToolSettings(tools=[add])).with_tools(Example("row 1", "Plain text."))


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("(12.5 + 3) * 4", "62"),
        ("0.1 + 0.2", "0.3"),
        ("-2^10 // 3 % 7", "1"),
        ("1/3", "0.333333333333"),
        ("9**0.5", "3"),
    ],
)
def test_the_calculator_calculates(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression", ["__import__('os')", "x", "'a' * 9", "9**9**9", "1/0", "1 +", "True", "(-1)**0.5"]
)
def test_the_calculator_runs_no_code(expression):
    with pytest.raises(ValueError, match=r"\.$"):
        calculator(expression)


def test_the_treasure_hunt_is_won_only_by_following_each_note():
    def reward(answer):
        game = TreasureHunt()
        note = game.reset(seed=3)
        while note is not None:
            assert game.trail[game.reached] in note
            note = game.respond([{"role": "assistant", "content": answer(game, note)}])
        return game.get_reward(), game.reached

    assert reward(lambda game, _: f"The {game.trail[game.reached].title()}.") == (1, 3)
    assert reward(lambda game, _: game.trail[0]) == (0, 1)
    assert reward(lambda _, note: note) == (0, 0)
