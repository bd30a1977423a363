"""Ways to break a run at a given step, and the check that it came to no harm."""

import json
import os
import signal

import numpy as np

from rloom.runs.reports import Callback
from tests import oracles, tiny

# With momentum, clipping and a schedule, so that each part of a checkpoint matters.
ADAM = {"optim": "adamw_torch_fused", "learning_rate": 2e-3, "lr_scheduler_type": "cosine", "warmup_steps": 1}
ADAM |= {"weight_decay": 0.1, "max_grad_norm": 0.5}


class After(Callback):
    """Does something after each of these steps."""

    def __init__(self, actions):
        self._actions = actions

    def on_step(self, report):
        self._actions.get(report.step, lambda: None)()


def stop_after(step, number=signal.SIGTERM):
    return After({step: lambda: signal.raise_signal(number)})


def signal_worker(folder, role, rank=0, number=signal.SIGKILL):
    workers = json.loads((folder / "workers.json").read_text())
    [pid] = [worker["pid"] for worker in workers if (worker["role"], worker["rank"]) == (role, rank)]
    assert pid != os.getpid(), "a run whose workers are killed needs `actors=True`"
    os.kill(pid, number)
    return pid


def column(folder, name, file="metrics.jsonl"):
    return [row.get(name) for row in tiny.read_jsonl(folder / file)]


def assert_unharmed(folder, unbroken, start):
    """The two runs agree, by their folders, and each step is logged once."""
    assert column(folder, "step") == list(range(1, len(column(unbroken, "step")) + 1))
    for name in ("num_tokens", "learning_rate", "staleness"):
        assert column(folder, name) == column(unbroken, name)
    if (unbroken / "completions.jsonl").exists():
        for name in ("step", "row", "completion", "version"):
            assert column(folder, name, "completions.jsonl") == column(unbroken, name, "completions.jsonl")
    np.testing.assert_allclose(column(folder, "grad_norm"), column(unbroken, "grad_norm"), rtol=1e-4)
    moved = oracles.saved(unbroken / "final") - start
    assert oracles.relative_error(oracles.saved(folder / "final") - start, moved) < 1e-3
