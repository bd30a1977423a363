"""Tools, environments and rewards for the tests of episodes. Workers load this as a user's file."""

import asyncio
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

_kept, _GENERATOR = [], np.random.default_rng()


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def dawdle(text: str) -> str:
    """Answer after a time that differs from run to run.

    Args:
        text: What to answer.
    """
    await asyncio.sleep(random.SystemRandom().uniform(0, 0.05))
    return text * random.randint(1, 4)


def misbehave(how: str) -> str:
    """Do what tools should not.

    Args:
        how: What to do.
    """
    match how.partition(" "):
        case "raise", _, _:
            raise ValueError("No such city.")
        case "sleep", _, _:
            while True:
                try:  # noqa: SIM105
                    time.sleep(60)
                except Exception:
                    pass
        case "spin", _, _:  # in C, with the interpreter's lock
            return str(sum(range(10**15)))
        case "exit", _, _:
            sys.exit(3)
        case "die", _, _:
            os._exit(3)
        case "flood", _, _:
            print("noise" * 10**6)
            return "start" + "x" * 10**7 + "end"
        case "leak", _, _:
            _kept.append(b"x" * 2**28)
        case "count", _, _:
            _kept.append(1)
            return str(len(_kept))
        case "spawn", _, _:
            return str(subprocess.Popen(["sleep", "600"]).pid)
        case "await", _, path:
            while not Path(path).exists():
                time.sleep(0.01)
        case "array", _, _:
            return np.arange(3)
        case "say", _, text:
            return text
    return "\ud800"


class Counter:
    """It counts up from a random start. With `notes`, it leaves a file there for as long as it is open."""

    def reset(self, number=0, notes=None, fails="", varies=False, **_):
        self.total, self.fails, self.lock = random.randint(0, 9), fails or "", threading.Lock()
        self.note = Path(notes, str(os.getpid())) if notes else None
        if self.note:
            self.note.touch()
        self._fail("reset")
        return f" Start at {self.total}." + (f" I am {os.getpid()}." if varies else "")

    def step(self, by: int) -> str:
        """Count on.

        Args:
            by: How far.
        """
        self.total += by
        self._fail(f"step {by}")
        return f"Now {self.total}."

    def get_reward(self):
        self._fail("get_reward")
        return self.total % 5

    def close(self):
        if self.note:
            self.note.unlink()

    def _fail(self, when):
        if match := re.fullmatch(f"{when}: (.*)", self.fails):
            misbehave(match[1])


class Owner:
    """As written for TRL: it draws its own tasks, and keeps things that cannot be copied."""

    def __init__(self):
        self.draw, self.table, self.folder = random.Random(42), "x" * 2**21, tempfile.TemporaryDirectory()

    def reset(self, **_):
        self.kept, self.error = "", subprocess.CalledProcessError(cmd="a", returncode=1)
        self.error.args = ()  # it is then pickled, and cannot be loaded
        return f"Task {self.draw.random()} {_GENERATOR.random()}"

    def keep(self, size: int) -> str:
        """Keep a text.

        Args:
            size: Its length.
        """
        self.kept = "x" * size
        return "Kept."


class Parrot:
    """A user who repeats the policy's turns, for as long as they hold an `a`."""

    async def reset(self, greeting=None):
        self.heard = []
        return greeting

    async def respond(self, messages):
        self.heard.append(len(messages))
        return f"You said {messages[-1]['content']}" if "a" in messages[-1]["content"] else None


def letters(completions, completion_ids, completion_mask, **_):
    assert [len(ids) for ids in completion_ids] == [len(mask) for mask in completion_mask]
    return [sum(m["content"].count("a") for m in messages if m["role"] == "assistant") for messages in completions]


def turns(completions, **_):
    return [float(sum(len(m["content"]) % 3 + (m["role"] == "tool") for m in messages)) for messages in completions]


def totals(environments, **_):
    assert all(isinstance(environment, Counter) for environment in environments)
    return [environment.total / 10 for environment in environments]
