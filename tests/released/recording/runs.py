"""Record the release's runs. It runs only under `make_fixtures.py`."""

import json
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from jobs import pipeline
from rloom.errors import Stopped
from tests import oracles, preferences, tiny
from tests.released import cases, observing
from tests.released.cases import FIXTURES, HERE, STOPPED_AFTER

_RESULTS = ("*.jsonl", "summary.json", "progress/*.json", "final/*.safetensors", "final/reward_model.json")


class Stopping(cases.Recorder):
    def on_step(self, report):
        super().on_step(report)
        if len(self.steps) == STOPPED_AFTER:
            if "rows_done" in report.metrics:
                raise Stopped("Stopped.", signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)


def write(path, value):
    (FIXTURES / path).write_text(json.dumps(value, indent=1) + "\n", "utf-8")


def inputs():
    folder, prompts = FIXTURES / "inputs", tiny.prompt_rows(40)
    answers = (" was good", " we liked it", " is very bad")
    tiny.write_jsonl(folder / "prompts.jsonl", [row | {"answer": answers[n % 3]} for n, row in enumerate(prompts)])
    pairs = preferences.liking_good(16)
    tiny.write_jsonl(folder / "pairs.jsonl", pairs[:10])
    tiny.write_jsonl(folder / "held_out_pairs.jsonl", pairs[10:])
    conversations = []
    for number, (row, pair) in enumerate(zip(prompts[:13], pairs, strict=False)):
        texts = [row["prompt"], pair["chosen"].strip(), "and", pair["rejected"].strip()][: 2 + 2 * (number % 2)]
        messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
        conversations.append({"messages": messages})
    tiny.write_jsonl(folder / "conversations.jsonl", conversations)
    (folder / "chat.jinja").write_text(tiny.CHAT_TEMPLATE, "utf-8")


def stages():
    with _workspace() as workspace:
        write("pipeline.json", observing.stages_in(pipeline.run(cases.located(cases.PIPELINE, workspace))))


def record(name):
    shutil.rmtree(FIXTURES / name, ignore_errors=True)
    with _workspace() as workspace:
        unbroken, stopped = workspace / "unbroken", workspace / "stopped"
        cases.run(name, workspace, unbroken)
        _keep([file for pattern in _RESULTS for file in unbroken.glob(pattern)], name, workspace)
        stops, trains = name != "rloo-ahead", (unbroken / "final").exists()
        facts = {"names": observing.names_in(unbroken, STOPPED_AFTER if stops else 0)}
        if trains:
            start = oracles.saved(_start(name, workspace))
            facts["distance_moved"] = float((oracles.saved(unbroken / "final") - start).norm())
        write(f"{name}/facts.json", facts)
        if stops:
            with pytest.raises(Stopped):
                cases.run(name, workspace, stopped, Stopping())
            # One is megabytes long, and the other names this machine.
            left_out = ("report.html", "workers.json")
            _keep(
                [file for file in stopped.rglob("*") if file.is_file() and file.name not in left_out], name, workspace
            )


def _start(name, workspace):
    """The folder with the weights before training, among them those that the seed made."""
    if name == "rloo":
        return workspace / "policy"
    cases.run(name, workspace, workspace / "start", learning_rate=0, max_steps=1)
    return workspace / "start/final"


def _keep(files, name, workspace):
    for file in files:
        data, copy = file.read_bytes(), FIXTURES / name / file.relative_to(workspace)
        if file.name == "config.yaml":
            data = data.replace(bytes(workspace), HERE.encode())
        assert bytes(workspace) not in data, file
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(data)


@contextmanager
def _workspace():
    with tempfile.TemporaryDirectory() as folder:
        yield cases.lay_out(Path(folder).resolve())
