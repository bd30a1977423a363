"""Running a command, and watching the memory of all of its processes."""

import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_SECONDS_BETWEEN_LOOKS = 1.0


class Failure(SystemExit):
    pass


@dataclass
class Usage:
    launched: float  # seconds since the epoch
    pid: int
    peaks: dict[int, int] = field(default_factory=dict)  # each process's resident bytes
    total: int = 0  # the largest sum of them at one time. Libraries that they share count for each.
    gpu: int = 0  # the most bytes in use on the GPU


def watch(command: Sequence[str], gpu: str | None) -> Usage:
    with tempfile.TemporaryFile("w+") as output:
        launched, process = time.time(), psutil.Popen(command, stdout=output, stderr=output)
        usage = Usage(launched, process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):
                sizes = {own.pid: own.memory_info().rss for own in (process, *process.children(recursive=True))}
                usage.total = max(usage.total, sum(sizes.values()))
                for pid, size in sizes.items():
                    usage.peaks[pid] = max(usage.peaks.get(pid, 0), size, _high_water_mark(pid))
            usage.gpu = max(usage.gpu, _used_on(gpu))
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if process.returncode:
            output.seek(0)
            raise Failure(f"{' '.join(command)} failed:\n{output.read()[-6000:]}")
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
    answer = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    return 2**20 * int(answer) if answer.isdigit() else 0
