"""The GPU benchmark's results: the figures of each run, as JSON and as a table."""

import json
import statistics
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from benchmarks.gpu.runs import Run
from benchmarks.gpu.workloads import SYSTEMS, Workload

_PHASES = {"sample": ("sample",), "score": ("reference", "reward"), "train": ("train", "weight_sync")}  # the planner's


def write_json(file: Path, content: Any) -> None:
    """A reader, or a kill, finds the old content or the new."""
    (part := file.with_suffix(".part")).write_text(json.dumps(content, indent=2) + "\n")
    part.replace(file)


@dataclass
class Comparison:
    """Both systems on one workload."""

    workload: Workload
    runs: dict[str, Run] = field(default_factory=lambda: {system: Run() for system in SYSTEMS})
    plan: dict[str, Any] = field(default_factory=dict)  # what `preparation.plan` gave

    def figures(self, system: str, peak_flops: float | None) -> dict[str, Any]:
        """Means over the steps after the first, or of the first if there is no other."""
        run, tokens = self.runs[system], "completions/tokens"
        if not run.steps:
            return {}
        timed = run.steps[1:] or run.steps
        names = [name for name in timed[-1] if name.startswith(("time/", "busy/"))]
        means = {name: statistics.fmean(step.get(name, 0) for step in timed) for name in ("step_time", tokens, *names)}
        # `num_tokens` adds up over the run, and counts a prompt for each of its completions.
        all_tokens = (timed[-1]["num_tokens"] - (run.steps[0]["num_tokens"] if run.steps[1:] else 0)) / len(timed)
        counts = {"prompt": (all_tokens - means[tokens]) / self.workload.num_generations, "completion": means[tokens]}
        flops = sum(counts[kind] * cost for kind, cost in self.plan.get("flops_per_token", {}).items())
        return means | {
            "timed_steps": len(run.steps) - 1,
            "prompt_tokens": counts["prompt"],
            "longest_completion": max(step["completions/max_length"] for step in timed),
            "tokens_per_second": means[tokens] / means["step_time"],
            "share_of_peak_flops": flops / means["step_time"] / peak_flops if flops and peak_flops else None,
        }

    def speedup(self) -> float | None:
        """Of rloom over TRL, per generated token, since their completions differ. Each needs a timed step."""
        if any(len(run.steps) < 2 for run in self.runs.values()):
            return None
        ours, theirs = (self.figures(system, None)["tokens_per_second"] for system in SYSTEMS)
        return ours / theirs

    def as_json(self, peak_flops: float | None) -> dict[str, Any]:
        runs = {name: {"figures": self.figures(name, peak_flops)} | asdict(run) for name, run in self.runs.items()}
        return {"workload": asdict(self.workload), **self.plan, "speedup": self.speedup(), **runs}

    def as_table(self, peak_flops: float | None) -> Table:
        estimate = self.plan.get("estimate", {})
        planned = estimate and estimate | {
            f"time/{phase}": sum(estimate["phases"][part] for part in parts) for phase, parts in _PHASES.items()
        }
        ours, theirs = (asdict(self.runs[system]) | self.figures(system, peak_flops) for system in SYSTEMS)
        speedup = self.speedup()
        table = Table(
            "",
            "rloom",
            f"Planner ({estimate['device']})" if estimate else "Planner",
            "TRL",
            title=self.workload.title,
            caption=speedup and f"rloom generates and trains on {speedup:.2f}x TRL's tokens a second.",
        )
        for label, (key, show) in _ROWS.items():
            values = (column.get(key) for column in (ours, planned, theirs))
            table.add_row(label, *("" if value is None else show(value) for value in values))
        return table


def fast_paths_table(results: Mapping[str, Any]) -> Table:
    """Show what `benchmarks.gpu.fast_paths` has written."""
    table = Table("Fast path", "Workload", "Work", "On, ms", "Off, ms", "Gain", title="Each fast path, on and off")
    notes = list(results.get("warnings", ()))
    for timing in results.get("timings", ()):
        times = [f"{1000 * timing[key]:.2f}" if key in timing else "" for key in ("on", "off")]
        gain = "failed" if "error" in timing else f"{timing['off'] / timing['on']:.2f}x"
        table.add_row(timing["path"], timing["workload"], timing["work"], *times, gain)
        notes += [f"{timing['path']}: {timing['error']}"] if "error" in timing else []
    table.caption, table.caption_justify = Text("\n".join(notes)), "left"
    return table


_ROWS: Mapping[str, tuple[str, Callable[[Any], str]]] = {
    "Status": ("status", str),
    "Timed steps": ("timed_steps", lambda count: str(count or "0: warm-up shown")),
    "Step, s": ("step_time", "{:.2f}".format),
    **{f"  {phase}, s": (f"time/{phase}", "{:.2f}".format) for phase in _PHASES},
    "Generated tokens a step": ("completions/tokens", "{:,.0f}".format),
    "Longest completion": ("longest_completion", "{:,.0f}".format),
    "Generated tokens/s": ("tokens_per_second", "{:,.0f}".format),
    "Share of peak FLOPs": ("share_of_peak_flops", "{:.1%}".format),
    "Peak GPU memory, GiB": ("peak_gpu_memory", lambda size: f"{size / 2**30:.1f}"),
    "Micro-batch": ("microbatch", str),
}
