"""A tracker's client that writes down what it is told, and goes wrong where the run's name says."""

import os
import signal
import time


class Unreliable:
    def __init__(self, run):
        self._run, self.link = run, "https://me:hunter2@tracker.example/run"
        (run.folder / "pid").write_text(str(os.getpid()))
        self._at("start")

    def log(self, entry):
        self._at(f"step {entry.step}")
        self._note(f"{entry.step}{'+' * len(entry.tables)}")

    def close(self, outcome):
        self._at("end")
        self._note(outcome)

    def _note(self, text):
        with (self._run.folder / "told").open("a") as file:
            print(text, file=file)

    def _at(self, moment):
        print("chatter")
        fault, _, moments = self._run.name.partition(" at ")
        if moment not in moments.split(", "):
            return
        if fault == "hang":
            time.sleep(600)
        if fault == "death":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ConnectionError(f"{self.link} is down")
