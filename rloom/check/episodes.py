"""Trying a job's episodes without a model: its environment starts, and a scripted policy takes two or three turns."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from rloom.episodes.chat import EpisodeChat
from rloom.episodes.runner import EpisodeRunner
from rloom.episodes.setup import EpisodeSetup
from rloom.errors import UserError
from rloom.records import Completion, Message, Prompt
from rloom.rollout.tool_client import EpisodeRequest

_KEY = (0, 0)
_PLACEHOLDERS = {"integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}}


def try_episode(setup: EpisodeSetup, prompt: Prompt) -> tuple[Completion, Completion]:
    """Return a scripted episode, whose tokens begin with its prompt, and one that was cut off at its first token.

    The environment's `reset` and `get_reward` really run. No tool does, and nor does `respond`.
    """
    with closing(EpisodeRunner([setup])) as runner:
        started = cut_off = runner.submit(EpisodeRequest(_KEY, prompt)).result()
        assert started.episode is not None
        if not started.has_failed:
            turn = started.extended(np.array(setup.stop_ids[:1] or [0], np.int32), np.zeros(1, np.float32))
            cut_off = runner.submit(
                EpisodeRequest(_KEY, replace(prompt, token_ids=prompt.token_ids[:0]), turn)
            ).result()
    if cut_off.episode and cut_off.has_failed:
        raise UserError(f"The environment fails on row {prompt.row} (counted from 0). {cut_off.episode.error}")
    scripted, chat = started, setup.chat()
    for message, reply in _script(setup, prompt):
        scripted = _with_turn(scripted, chat, prompt, message, reply)
    return scripted, cut_off


def _script(setup: EpisodeSetup, prompt: Prompt) -> Iterator[tuple[Message, Message | None]]:
    """Yield the policy's turns, each with its reply."""
    for schema in prompt.variables.get("tools", ())[:1]:
        name, parameters = schema["function"]["name"], schema["function"]["parameters"]["properties"]
        arguments: dict[str, Any] = {
            key: _PLACEHOLDERS.get(str(p.get("type")), "TEXT") for key, p in parameters.items()
        }
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        yield {"content": "", "tool_calls": [call]}, {"role": "tool", "name": name, "content": "RESULT"}
    if (environment := setup.toolbox.environment_of(prompt.columns)) and environment.responds:
        yield {"content": "MOVE"}, {"role": "user", "content": "RESPONSE"}
    yield {"content": "ANSWER"}, None


def _with_turn(
    episode: Completion, chat: EpisodeChat, prompt: Prompt, message: Message, reply: Message | None
) -> Completion:
    tokens = chat.scripted_turn({"role": "assistant"} | message, prompt, reply)
    episode = episode.extended(tokens, np.zeros(len(tokens), np.float32))
    return episode.extended(chat.reply_ids([reply], int(tokens[-1]), prompt.variables)) if reply else episode
