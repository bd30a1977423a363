"""A tool worker, with real processes: what a tool or an environment can cost, and where an episode stops."""

import itertools
import json
import os
import signal
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import psutil
import pytest
from ray import cloudpickle

from rloom.episodes.metrics import episode_counts, episode_metrics
from rloom.episodes.runner import EpisodeRunner
from tests.agents import TOOLS, Player, call, episode_setup

FUNCTIONS = {"tools": [f"{TOOLS}:{name}" for name in ("add", "dawdle", "misbehave")]}
COUNTER = {"environment_factory": f"{TOOLS}:Counter"}
LIMITS = {"tool_timeout": 1, "max_tool_response_length": 100, "tool_memory_gib": 0.2}


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    runners, numbers = {}, itertools.count()

    def player(settings, key=None, **columns):
        if (name := repr(settings)) not in runners:
            setup = episode_setup(tmp_path_factory.mktemp("tokenizer"), **settings)
            runners[name] = stack.enter_context(closing(EpisodeRunner([setup], cloudpickle.dumps))), setup
        return Player(*runners[name], key or (next(numbers), 0), **columns)

    with ExitStack() as stack:
        yield player


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("turn", "failure", "message"),
    [
        (call("misbehave", how="raise"), "error", "{'error': 'No such city.'}"),
        (call("misbehave", how="exit"), "error", "{'error': '3'}"),
        (call("misbehave", how="die"), "crash", "ended its process"),
        (call("misbehave", how="sleep"), "timeout", "too long"),
        (call("misbehave", how="spin"), "timeout", "too long"),
        (call("misbehave", how="leak"), "memory", "too much memory"),
        (call("add", a=1), "bad_arguments", "missing a required argument: 'b'"),
        (call("subtract", a=1), "unknown_tool", "The tools are: add, dawdle, misbehave."),
        (call("x" * 100), "unknown_tool", "Tool unknown not found"),
        ('<tool_call>\n{"name": "add", "arguments": {"a": }\n</tool_call>', "malformed", "cannot be read"),
        ('<tool_call>\n{"name": "add", "arguments": [1]}\n</tool_call>', "malformed", "no mapping"),
        ("<tool_call>\n[]\n</tool_call>", "malformed", "cannot be read"),
        (call("misbehave", how="say \ud800"), "malformed", "cannot be read"),
        (call("add", a=json.loads("[" * 50 + "]" * 50), b=1), "malformed", "nested too deeply"),
        (call("misbehave", how="surrogate"), None, "?"),
        (call("misbehave", how="array"), None, "[0 1 2]"),
    ],
)
def test_a_call_that_fails_is_a_message_and_is_counted_and_the_episode_goes_on(play, turn, failure, message):
    game = play(FUNCTIONS | LIMITS | ({} if failure == "timeout" else {"tool_timeout": 60}))
    assert message in game.say(turn)
    assert game.say(call("add", a=2, b=3)) == "5"
    game.say("Done.")
    assert [each.failure for each in game.episode.calls] == [failure, None]
    assert (game.episode.stop_reason, game.completion.ended, game.completion.text) == ("finished", True, "Done.")
    metrics = episode_metrics(episode_counts([game.completion]))
    assert (metrics["tools/call_frequency"], metrics["episodes/mean_turns"]) == (2, 3)
    assert metrics["tools/failure_frequency"] == bool(failure) / 2 == metrics.get(f"tools/failures/{failure}", 0) / 2


def test_a_flood_is_cut_in_the_result_and_in_the_log(tmp_path, capfd):
    setup = episode_setup(tmp_path, **FUNCTIONS | LIMITS | {"tool_timeout": 60})
    with closing(EpisodeRunner([setup])) as runner:
        game = Player(runner, setup)
        result = game.say(call("misbehave", how="flood"))
    assert len(result) <= 100 and result.startswith("start") and result.endswith("end") and "10000008 char" in result
    assert game.episode.calls[0].is_shortened
    assert 1000 < len(printed := capfd.readouterr().err) < 20_000 and "prints more" in printed


def test_an_episode_shares_no_global_with_another_and_leaves_no_process(play):
    first, second = play(FUNCTIONS), play(FUNCTIONS)
    assert [game.say(call("misbehave", how="count")) for game in (first, second)] == ["1", "1"]
    pid = int(first.say(call("misbehave", how="spawn")))
    assert not is_gone(pid)
    first.say("Done.")
    eventually(lambda: is_gone(pid))


def test_an_episode_goes_on_while_another_waits_for_its_call(play, tmp_path):
    slow, quick = play(FUNCTIONS), play(FUNCTIONS)
    waiting = slow.submit(call("misbehave", how=f"await {tmp_path / 'go'}"))
    assert [quick.say(call("add", a=n, b=1)) for n in range(3)] == ["1", "2", "3"] and not waiting.done()
    (tmp_path / "go").touch()
    assert waiting.result().episode.calls[0].failure is None


def test_the_calls_of_one_turn_are_answered_in_order(play):
    game = play(FUNCTIONS)
    game.say(call("dawdle", text="z") + "\n" + call("add", a=1, b=1))
    assert [(m["name"], m["content"][0]) for m in game.completion.messages[1:]] == [("dawdle", "z"), ("add", "2")]


def test_at_the_turn_limit_the_last_call_runs_and_no_turn_follows(play):
    game = play(COUNTER | {"max_tool_calling_iterations": 1})
    start = int(game.episode.observation[-2])
    game.say(call("step", by=1))
    assert game.episode.stop_reason is None
    assert game.say(call("step", by=2)) == f"Now {start + 3}."
    assert (game.episode.stop_reason, game.episode.reward, game.episode.mask[-1]) == (
        "max_turns",
        (start + 3) % 5,
        True,
    )


def test_a_turn_that_is_cut_off_makes_no_call_and_is_no_parse_error(play):
    for turn in (call("add", a=1, b=1), call("add", a=1, b=1)[:20]):
        game = play(FUNCTIONS)
        game.say(turn, ended=False)
        assert (game.episode.stop_reason, game.episode.calls, game.completion.ended) == ("max_length", (), False)


def test_a_reply_that_leaves_no_room_for_a_token_ends_the_episode(play):
    roomy = play(FUNCTIONS)
    roomy.say(call("add", a=1, b=1))
    for spare, reason in ((0, "max_length"), (1, None)):
        game = play(FUNCTIONS | {"max_completion_length": len(roomy.completion.token_ids) + spare})
        assert (game.say(call("add", a=1, b=1)), game.episode.stop_reason) == ("2", reason)
        assert game.episode.mask[-1] == bool(reason)


def test_an_episode_has_a_time_limit_of_its_own(play):
    game = play(FUNCTIONS | LIMITS | {"episode_timeout": 0.5})
    assert "out of time" in game.say(call("misbehave", how="sleep") + call("add", a=1, b=1))
    assert (game.episode.stop_reason, game.completion.ended) == ("timeout", False)


def test_a_group_starts_alike_and_groups_differ(play):
    starts = [[play(COUNTER, (group, n)).episode.observation for n in range(2)] for group in range(100, 106)]
    assert all(first == second for first, second in starts) and len({first for first, _ in starts}) > 1


@pytest.mark.parametrize("fails", ["", "reset: raise", "reset: sleep", "get_reward: raise", "step 1: sleep"])
def test_an_environment_is_closed_on_every_path(play, tmp_path, fails):
    game = play(COUNTER | LIMITS, notes=str(tmp_path), fails=fails)
    if not fails.startswith("reset"):
        assert len(list(tmp_path.iterdir())) == 1
        game.say(call("step", by=1))
        game.say("Done.")
    assert not list(tmp_path.iterdir())
    assert game.completion.has_failed == fails.startswith(("reset", "get_reward"))
    assert ("No such city" in (game.episode.error or "")) == fails.endswith("raise")
    assert len(game.completion.token_ids) and bool(game.completion.length) != fails.startswith("reset")


def test_closing_a_worker_closes_its_environments_even_in_a_call(tmp_path):
    (notes := tmp_path / "notes").mkdir()
    setup = episode_setup(tmp_path, **COUNTER)
    with closing(EpisodeRunner([setup])) as runner:
        games = [Player(runner, setup, (n, 0), notes=str(notes), fails="step 1: sleep") for n in range(2)]
        games[0].submit(call("step", by=1))
        time.sleep(0.2)
        assert len(list(notes.iterdir())) == 2
    assert not list(notes.iterdir())


@pytest.mark.parametrize("how", ["die", "sleep"])
def test_a_call_that_ends_its_process_has_no_effect_on_the_environment(play, how):
    game = play(COUNTER | LIMITS, fails=f"step 100: {how}")
    total = int(game.say(call("step", by=2)).strip("Now ."))
    assert "error" in game.say(call("step", by=100))
    assert game.say(call("step", by=3)) == f"Now {total + 3}."


@pytest.mark.parametrize("varies", [False, True])
def test_a_killed_process_is_replayed_and_an_environment_that_then_differs_is_not_scored(play, tmp_path, varies):
    game = play(COUNTER, notes=str(tmp_path), varies=varies)
    total = int(game.say(call("step", by=2)).strip("Now ."))
    [pid] = [int(note.name) for note in tmp_path.iterdir()]
    os.kill(psutil.Process(pid).ppid(), signal.SIGKILL)  # the fork server
    os.kill(pid, signal.SIGKILL)
    reply = game.say(call("step", by=3))
    assert game.completion.has_failed == varies
    assert "gave another result" in game.episode.error if varies else reply == f"Now {total + 3}."


def test_a_request_that_comes_again_is_not_applied_twice(play):
    game = play(COUNTER)
    first = game.submit(call("step", by=2)).result()
    assert game.say(call("step", by=2)) == first.messages[-1]["content"]


def test_rewards_get_a_copy_of_the_environment_also_of_an_episode_that_was_stored(play):
    game = play(COUNTER)
    total = int(game.say(call("step", by=2)).strip("Now ."))
    game.say("Done.")
    state = game.episode.environment
    assert (state.restore().total, state.left_out) == (total, ("lock",))
    game.completion = replace(game.completion, episode=replace(game.episode, environment=None))
    assert game.submit([], ended=True).result().episode.environment == state


def test_the_methods_of_the_interface_are_no_tools(play):
    game = play(COUNTER)
    assert [schema["function"]["name"] for schema in game.prompt.variables["tools"]] == ["step"]
    for name in ("reset", "get_reward", "close", "_fail"):
        assert "not found" in game.say(call(name))


def test_an_observation_beyond_the_limit_leaves_the_episode_unscored(play):
    game = play({"environment_factory": f"{TOOLS}:Parrot", "max_prompt_length": 300}, greeting="a" * 300)
    assert game.completion.has_failed and "Raise `max_prompt_length`" in game.episode.error


OWNER = {"environment_factory": f"{TOOLS}:Owner"}


def test_an_environment_with_generators_of_its_own_draws_by_its_group(play):
    tasks = [play(OWNER, key).episode.observation.split() for key in ((200, 0), (200, 1), (201, 0))]
    assert tasks[0] == tasks[1] and tasks[0][1] != tasks[2][1] and tasks[0][2] != tasks[2][2]


@pytest.mark.parametrize("size", [2**21, 2**25])
def test_a_copy_has_what_a_call_stored_or_else_its_episode_is_unscored(play, size):
    game = play(OWNER)
    game.say(call("keep", size=size))
    game.say("Done.")
    assert game.completion.has_failed == (size > 2**24)
    if not game.completion.has_failed:
        state = game.episode.environment
        assert (len(state.restore().kept), set(state.left_out)) == (size, {"table", "folder", "error"})


def test_rewards_do_not_take_a_reply_that_the_policy_never_read_for_its_answer(play):
    game = play(FUNCTIONS | {"max_tool_calling_iterations": 0})
    assert game.say(call("add", a=40, b=2)) == "42"
    assert [message["role"] for message in game.completion.content] == ["assistant"]
