"""Running a command, and watching the memory of all of its processes."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil

_POLL_SECONDS = 0.25  # nvidia-smi keeps no peak, and a phase on a GPU may take under a second
SECONDS_TO_EXIT = 5.0


class Failure(SystemExit):
    pass


@dataclass
class Usage:
    launched: float  # seconds since the epoch
    pid: int
    peaks: dict[int, int] = field(default_factory=dict)  # each process's resident bytes
    total: int = 0  # the largest sum of them at one time. Libraries that they share count for each.
    gpu: int = 0  # the most bytes in use on the GPU
    exit_code: int | None = None  # None if it was stopped


def command_for(module: str, workload: str, steps: int, folder: Path, flags: Sequence[str]) -> list[str]:
    """The command of `jobs.rloo` or `benchmarks.trl_peer`. Each writes a `metrics.jsonl` into the folder."""
    shared = ["--config", workload, "--max_steps", str(steps), "--output_dir", str(folder)]
    return [sys.executable, "-m", module, *shared, *flags]


def watch(command: Sequence[str], gpu: str | None) -> Usage:
    """Run the command to its end. Raises a `Failure` with its last output if it fails."""
    with tempfile.TemporaryFile("w+") as output:
        usage = watch_until(lambda: False, command, gpu, output)
        if usage.exit_code:
            output.seek(0)
            raise Failure(f"{' '.join(command)} failed:\n{output.read()[-6000:]}")
    return usage


def watch_until(should_stop: Callable[[], bool], command: Sequence[str], gpu: str | None, output: IO[str]) -> Usage:
    """Run the command until it ends or `should_stop`. Either way, none of its processes is left."""
    used_before = _used_on(gpu)
    launched, process = time.time(), psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    usage, seen = Usage(launched, process.pid), set[psutil.Process]()
    try:
        while process.poll() is None and not should_stop():
            with suppress(psutil.Error):
                seen.update(children := process.children(recursive=True))
                sizes = {member.pid: member.memory_info().rss for member in (process, *children)}
                usage.total = max(usage.total, sum(sizes.values()))
                for pid, size in sizes.items():
                    usage.peaks[pid] = max(usage.peaks.get(pid, 0), size, _high_water_mark(pid))
            usage.gpu = max(usage.gpu, _used_on(gpu))
            time.sleep(_POLL_SECONDS)
        usage.exit_code = process.poll()
    finally:
        with suppress(psutil.Error):
            seen.update(process.children(recursive=True))
        for member in (process, *seen):
            with suppress(psutil.Error):
                member.kill()
        # A killed process holds its GPU memory for a moment, which would count towards the next command's peak.
        end = time.monotonic() + SECONDS_TO_EXIT
        while (process.poll() is None or _used_on(gpu) > used_before) and time.monotonic() < end:
            time.sleep(0.05)
    return usage


def _high_water_mark(pid: int) -> int:
    """Linux keeps it, and so misses no peak between two looks."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return 1024 * int(found[1])
    return 0


def _used_on(gpu: str | None) -> int:
    if gpu is None or not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=False, timeout=2).stdout.strip()
    except subprocess.TimeoutExpired:
        return 0
    return 2**20 * int(answer) if answer.isdigit() else 0
