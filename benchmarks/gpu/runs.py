"""One run of one system on one workload, in processes of its own and within its share of the time."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.watching import watch_until

_OVERRUN = 1.5  # times its share, that a run may take to finish its first timed step
_LEAST_SECONDS = 35  # that each run keeps, since a shorter one would only start up
_ERROR_CHARACTERS = 2000


@dataclass(frozen=True)
class TimeShare:
    """Two moments on `time.monotonic`."""

    end: float  # a run that has a timed step starts none that would end later
    limit: float  # any run is stopped here


def share_time(now: float, deadline: float, expected: Sequence[float]) -> TimeShare:
    """The share of the next run. `expected` has its seconds and those of the later runs, which get what it leaves."""
    left = max(0.0, deadline - now)
    least = min(_LEAST_SECONDS, left / len(expected))
    most = left - least * (len(expected) - 1)
    share = min(max(least, left * expected[0] / sum(expected)), most)
    return TimeShare(now + share, now + min(_OVERRUN * share, (share + left) / 2, most))


@dataclass
class Run:
    status: str = "not started"  # then "running", and at last "finished", "timed out" or "failed"
    steps: list[dict[str, float]] = field(default_factory=list)  # the metrics of each; the first only warms up
    seconds: float = 0.0  # in all, with the start-up
    peak_gpu_memory: int | None = None  # in bytes, as nvidia-smi sees it
    microbatch: int | None = None  # TRL's
    error: str | None = None  # the end of its output, if it did not finish


@dataclass(frozen=True)
class Runner:
    wanted_steps: int
    share: TimeShare
    gpu: str | None
    folder: Path  # for the command's own output, among which is a `metrics.jsonl`
    log: Path
    on_step: Callable[[], None]

    def measure(self, run: Run, command: Sequence[str]) -> None:
        """Fills in `run` as the steps come. The command is stopped after the last, before it saves a model."""
        run.status, run.steps, run.error = "running", [], None
        started, is_done = time.monotonic(), False
        (metrics := self.folder / "metrics.jsonl").unlink(missing_ok=True)

        def should_stop() -> bool:
            nonlocal is_done
            # A step that is being written has no line break yet.
            lines = metrics.read_text(encoding="utf-8").split("\n")[:-1] if metrics.exists() else []
            if len(lines) > len(run.steps):
                run.steps = [json.loads(line) for line in lines]
                next_is_late = time.monotonic() + run.steps[-1]["step_time"] > self.share.end
                is_done = len(lines) >= self.wanted_steps or (len(lines) > 1 and next_is_late)
                self.on_step()
            return is_done or time.monotonic() > self.share.limit

        with self.log.open("w") as output:
            usage = watch_until(should_stop, command, self.gpu, output)
        should_stop()  # for the steps since the last look
        run.seconds += time.monotonic() - started
        run.peak_gpu_memory = usage.gpu or None
        run.status = "finished" if is_done else "timed out" if usage.exit_code is None else "failed"
        if not is_done:
            run.error = self.log.read_text(errors="replace")[-_ERROR_CHARACTERS:]

    def measure_halving(self, run: Run, command: Callable[[int], Sequence[str]], microbatch: int) -> None:
        """Starts again with half the micro-batch after an out-of-memory error, unless a step was timed before it."""
        while True:
            run.microbatch = microbatch
            self.measure(run, command(microbatch))
            is_out_of_memory = run.status == "failed" and "out of memory" in (run.error or "")
            if not is_out_of_memory or len(run.steps) > 1 or microbatch == 1:
                return
            microbatch //= 2
