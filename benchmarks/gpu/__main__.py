"""Time rloom and TRL on one GPU, with random weights and no network, beside the planner's estimates.

It also times each of rloom's fast paths, on and off. It exits with 1 unless every run has finished.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from benchmarks.gpu.results import Comparison, fast_paths_table, write_json
from benchmarks.gpu.runs import Run, Runner, TimeShare, share_time
from benchmarks.gpu.workloads import FAST_PATHS, SYSTEMS, WORKLOADS, small
from benchmarks.watching import command_for, watch_until
from rloom import gpus

_RESERVE = 15  # seconds, to stop the last run and to delete the models
_PARTS = ("rloom", FAST_PATHS, "trl")  # rloom goes first, so that what the deadline cuts short is TRL


class Benchmark:
    def __init__(self, flags: argparse.Namespace, scratch: Path, gpu: str | None) -> None:
        self._flags, self._scratch, self._gpu = flags, scratch, gpu
        self._started = time.monotonic()
        self._deadline = self._started + flags.seconds - _RESERVE
        self._machine: dict[str, Any] = {}
        self._comparisons = {
            name: Comparison(small(WORKLOADS[name]) if flags.small else WORKLOADS[name]) for name in flags.workloads
        }
        self._fast_paths: dict[str, Any] = {"status": "not started"}
        self._with_fast_paths = [name for name in flags.workloads if FAST_PATHS in WORKLOADS[name].seconds]
        # Each run with its expected seconds. It returns whether it has finished.
        self._order: list[tuple[Callable[[TimeShare], bool], float]] = []
        for part in flags.systems:
            if part in SYSTEMS:
                self._order += [
                    (partial(self._measure, part, comparison), comparison.workload.seconds[part])
                    for comparison in self._comparisons.values()
                ]
            elif self._with_fast_paths:
                seconds = sum(WORKLOADS[name].seconds[part] for name in self._with_fast_paths)
                self._order.append((self._time_fast_paths, seconds))

    def run(self) -> bool:
        """Whether every run has finished."""
        finished = []
        try:
            self._prepare()
            for number, (measure, _) in enumerate(self._order):
                expected = [seconds for _, seconds in self._order[number:]]
                finished.append(measure(share_time(time.monotonic(), self._deadline, expected)))
        finally:
            self._save()
            for comparison in self._comparisons.values():
                Console().print(comparison.as_table(self._machine.get("peak_flops")))
            if "timings" in self._fast_paths:
                Console().print(fast_paths_table(self._fast_paths))
            self._say(f"The results and each run's log are in {self._flags.output_dir}.")
        return all(finished)

    def _prepare(self) -> None:
        self._say("Making the models.")
        command = [sys.executable, "-m", "benchmarks.gpu.preparation", str(self._scratch), *self._comparisons]
        limit, log = (self._started + self._deadline) / 2, self._flags.output_dir / "preparation.log"
        with log.open("w") as output:
            watch_until(lambda: time.monotonic() > limit, command + ["--small"] * self._flags.small, self._gpu, output)
        self._machine = _read_json(self._scratch / "machine.json")
        for name, comparison in self._comparisons.items():
            comparison.plan = _read_json(self._scratch / name / "plan.json")
        if not all(comparison.plan for comparison in self._comparisons.values()):
            self._say(f"The preparation did not finish. {log} ends with:\n{_end_of(log)}")
        if machine := self._machine:
            versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
            rates = f"{machine['matmul_flops'] / 1e12:.3g} of {machine['peak_flops'] / 1e12:.3g} TFLOP/s"
            self._say(f"{machine['device']}, where a large matrix product reaches {rates}; {versions}.")
        self._save()

    def _measure(self, system: str, comparison: Comparison, share: TimeShare) -> bool:
        workload, run = comparison.workload, comparison.runs[system]
        name, config = f"{workload.name}-{system}", self._scratch / workload.name / "config.yaml"
        if not config.exists() or time.monotonic() > self._deadline:
            self._say(f"{name}: not started, for want of {'time' if config.exists() else 'its models'}.")
            return False
        self._say(f"{name}: starting, with a share of {share.end - time.monotonic():.0f} s.")
        folder, log = self._scratch / name, self._flags.output_dir / f"{name}.log"
        runner = Runner(workload.steps, share, self._gpu, folder, log, partial(self._note_step, name, run))
        command = partial(command_for, workload=str(config), steps=workload.steps, folder=folder)
        if system == "rloom":
            runner.measure(run, command("jobs.rloo", flags=[]))
        else:
            runner.measure_halving(
                run,
                lambda size: command("benchmarks.trl_peer", flags=["--microbatch", str(size)]),
                workload.trl_microbatch,
            )
        self._say(f"{name}: {run.status}." + (f" {log} ends with:\n{run.error}" if run.error else ""))
        self._save()
        return run.status == "finished"

    def _time_fast_paths(self, share: TimeShare) -> bool:
        self._say(f"{FAST_PATHS}: starting, with a share of {share.end - time.monotonic():.0f} s.")
        command = [sys.executable, "-m", "benchmarks.gpu.fast_paths", str(self._scratch), *self._with_fast_paths]
        command, log = command + ["--small"] * self._flags.small, self._flags.output_dir / f"{FAST_PATHS}.log"
        with log.open("w") as output:
            code = watch_until(lambda: time.monotonic() > share.limit, command, self._gpu, output).exit_code
        results = _read_json(self._scratch / "fast_paths.json")
        has_failed = code or any("error" in timing for timing in results.get("timings", ()))
        status = "timed out" if code is None else "failed" if has_failed else "finished"
        self._fast_paths = {"status": status} | results
        self._say(f"{FAST_PATHS}: {status}." + (f" {log} ends with:\n{_end_of(log)}" if code else ""))
        self._save()
        return status == "finished"

    def _note_step(self, name: str, run: Run) -> None:
        self._save()
        self._say(f"{name}: step {len(run.steps)} took {run.steps[-1]['step_time']:.2f} s.")

    def _save(self) -> None:
        peak = self._machine.get("peak_flops")
        workloads = {name: comparison.as_json(peak) for name, comparison in self._comparisons.items()}
        results = {"machine": self._machine, "seconds": time.monotonic() - self._started, "workloads": workloads}
        write_json(self._flags.output_dir / "results.json", results | {FAST_PATHS: self._fast_paths})

    def _say(self, message: str) -> None:
        print(f"[{time.monotonic() - self._started:3.0f} s] {message}", flush=True)


def _end_of(log: Path) -> str:
    return log.read_text(errors="replace")[-2000:]


def _read_json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text()) if file.exists() else {}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--output_dir", type=Path, default="runs/gpu-bench", help="for results.json and the logs (%(default)s)")
    add("--seconds", type=float, default=480, help="the deadline for the whole command (%(default)s)")
    add("--small", action="store_true", help="run tiny models of the same architectures, on the CPU")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="only these")
    add("--systems", nargs="+", choices=_PARTS, default=_PARTS, help="only these")
    flags = parser.parse_args(arguments)
    flags.systems = [part for part in _PARTS if part in flags.systems]
    if flags.systems == [FAST_PATHS] and not any(FAST_PATHS in WORKLOADS[name].seconds for name in flags.workloads):
        parser.error("the fast paths are timed on `long` and `hybrid`. Add one of them to --workloads.")
    if not flags.seconds > _RESERVE:
        parser.error(f"--seconds must be above {_RESERVE}, which are kept for cleaning up")
    if not flags.small and (gpus.gpus_are_hidden() or not gpus.probe_node().has_gpu):
        parser.error("it needs an NVIDIA GPU, and none is visible. `--small` runs the same code on a CPU.")
    try:
        flags.output_dir.mkdir(parents=True, exist_ok=True)
        write_json(flags.output_dir / "results.json", {})
    except OSError as error:
        parser.error(f"cannot write to --output_dir: {error}")

    gpu = None if flags.small else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.pop("RAY_ADDRESS", None)
    # Images often set it, and then each of a dozen processes compiles the packages that were copied in as source.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(CUDA_VISIBLE_DEVICES=gpu or "", HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it too stops the run and deletes the models
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-bench-") as scratch:
            return 0 if Benchmark(flags, Path(scratch), gpu).run() else 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
