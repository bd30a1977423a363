"""How long the report of a long run takes to write and to open: python -m benchmarks.long_report RLOO_RUN

The run's steps are repeated up to `--steps`, in a temporary folder. Opening needs `chromium` on PATH.
"""

import argparse
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from rloom.report.run import Log

_REPEATS = 3


def stretch(run: Path, folder: Path, steps: int, copies_of_completions: int) -> None:
    shutil.copy(run / "config.yaml", folder)
    for name, copies in (("metrics.jsonl", 1), ("completions.jsonl", copies_of_completions)):
        real = Log(run / name).sample_groups(lambda row: row["step"])
        ends = [[json.dumps(row | {"step": 0}).removeprefix('{"step": 0') for row in rows] for rows in real]
        with (folder / name).open("w") as file:
            for step, own in zip(range(1, steps + 1), itertools.cycle(ends)):
                file.writelines(f'{{"step": {step}{end}\n' for end in own * copies)


def building(folder: Path) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "jobs.report", folder], check=True, capture_output=True)
    return time.perf_counter() - start


def opening(file: Path) -> list[tuple[float, float]]:
    """Seconds until the first screen's charts are drawn, and those that a search takes."""
    times = []
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        flags.append("--host-resolver-rules=MAP * ~NOTFOUND")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        for _ in range(_REPEATS):
            page = browser.new_page(offline=True)
            page.goto(file.as_uri())
            plot = page.locator("section").first.locator(".plot").last
            plot.scroll_into_view_if_needed()  # it is drawn only then, and warnings may have pushed it down
            plot.locator(".trace").first.wait_for(state="attached")
            drawn = page.evaluate("performance.now()")
            search = """input => {
                const start = performance.now();
                input.value = "the";
                input.dispatchEvent(new Event("input"));
                input.getBoundingClientRect();
                return performance.now() - start;
            }"""
            times.append((drawn / 1000, page.get_by_label("Search").last.evaluate(search) / 1000))
            page.close()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--copies", type=int, default=4, help="of each step's completions")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stretch(flags.run, folder, flags.steps, flags.copies)
        built = statistics.median(building(folder) for _ in range(_REPEATS))
        drawn, searched = map(statistics.median, zip(*opening(folder / "report.html"), strict=True))
        print(", ".join(f"{file.name} {file.stat().st_size / 1e6:.1f} MB" for file in sorted(folder.glob("*.*l"))))
    print(f"rloom report {built:.1f} s, first screen {drawn:.1f} s, search {searched:.3f} s")


if __name__ == "__main__":
    main()
