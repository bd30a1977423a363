"""The one loop of the jobs that train nothing. A job says what it does with a batch; this writes and resumes."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from jobs.commands import REPORTS
from rloom.config.inference import InferenceConfig, SamplingJobConfig
from rloom.config.loading import ConfigSource, dump_config, load_config, log_secrets
from rloom.data.files import read_json
from rloom.integrations.requirements import check_requirements
from rloom.report.writing import reporting
from rloom.runs.folder import RUN_RECORD, RunFolder, choose_folder, in_folder, lock_folder, summary_if_complete
from rloom.runs.reports import Callback, Report, Result
from rloom.runs.terminal import ProgressBar, say, show_messages
from rloom.runs.writer import Batch, ResumableWriter

if TYPE_CHECKING:
    from actors.inference import InferenceRoles
    from cluster.group import WorkerGroup
    from rloom.evaluation.items import Item
    from rloom.evaluation.setup import Data, Setup

_GIVEN_ROWS_PER_WORKER = 64

Config = TypeVar("Config", bound=InferenceConfig)


@dataclass(frozen=True)
class Pass:
    """One pass over all rows. `work` also gets, for each earlier pass, its notes on the same rows."""

    name: str
    work: Callable[[InferenceRoles, list[Item], list[list[Any]]], Batch]
    policy: int | None = None  # to load first
    files: Sequence[str] = ()


class Job(Protocol):
    """What the loop needs of an inference job."""

    setup: Setup
    data: Data

    def passes(self) -> Sequence[Pass]: ...

    def check(self) -> None:
        """Raise for whatever else can be found wrong before a worker starts."""

    def summarise(self, notes: Iterator[Any]) -> dict[str, Any]:
        """Compute the run's summary from the last pass's notes."""

    def show(self, summary: Mapping[str, Any]) -> None: ...


def load_settings(
    schema: type[Config], sources: Iterable[ConfigSource], reward_funcs: Sequence[Callable[..., Any]]
) -> Config:
    """Load a job's config, check its requirements, and choose its `output_dir`."""
    show_messages()
    settings = load_config(schema, *sources, {"reward_funcs": list(reward_funcs)} if reward_funcs else {})
    check_requirements(settings)
    log_secrets(settings)
    folder = choose_folder(settings.output_dir, settings.run_name or settings.command, RUN_RECORD)
    return in_folder(settings, folder)


def run(job: Job, callbacks: Sequence[Callback]) -> Result:
    """Start the job's workers and run it, unless its folder holds the finished run already."""
    from actors.inference import start_workers
    from cluster.connection import connect
    from rloom.runs import resuming

    folder = Path(str(job.setup.config.output_dir))
    resuming.check_same_run(folder, job.setup.config, job.data.run_fingerprint)
    if summary := summary_if_complete(folder, job.passes()[-1].files):
        say(f"The run in {folder} has finished already, and stays as it is.")
        job.show(summary)
        return Result(str(folder), summary)
    job.check()
    with connect(), start_workers(job.setup, len(job.data.items)) as workers:
        return run_on(workers, job, callbacks)


def run_on(workers: Mapping[str, WorkerGroup], job: Job, callbacks: Sequence[Callback] = ()) -> Result:
    """Run the job on started workers, resuming from wherever the run's folder has got to."""
    from actors.inference import InferenceRoles
    from actors.tools import start_tool_workers

    with start_tool_workers([policy.episodes for policy in job.setup.policies]) as tools:
        return _run_passes(job, InferenceRoles(job.setup, workers, tools), callbacks)


def _run_passes(job: Job, roles: InferenceRoles, callbacks: Sequence[Callback]) -> Result:
    from rloom.runs import resuming

    config = roles.config
    with lock_folder(Path(str(config.output_dir)), RUN_RECORD) as folder:
        say(f"Run folder: {folder.path}")
        resuming.start_or_resume(folder, config, job.data.run_fingerprint)
        folder.write_config(dump_config(config))
        _write_worker_list(folder, roles)
        with reporting(folder, REPORTS):  # only now is the folder known to be this run's
            roles.check_folder(folder.path / "workers.json")
            writers: list[ResumableWriter] = []
            for number, current in enumerate(job.passes()):
                writers.append(resuming.open_writer(folder, number, current.files))
                _run_pass(job, roles, folder, current, writers, callbacks)
            items = job.data.items
            folder.write_json(
                "summary.json", items.row_counts.row_summary(items.rows) | job.summarise(writers[-1].notes())
            )
            summary = read_json(folder.path / "summary.json")
            job.show(summary)
            say(f"The rows are in {folder.path / 'results.jsonl'}")
    return Result(str(folder.path), summary)


def _write_worker_list(folder: RunFolder[Path], roles: InferenceRoles) -> None:
    folder.write_json("workers.json", roles.worker_list())


def _run_pass(
    job: Job,
    roles: InferenceRoles,
    folder: RunFolder[Path],
    current: Pass,
    writers: list[ResumableWriter],
    callbacks: Sequence[Callback],
) -> None:
    """Run a pass over the rows that it has not done yet. Its writer is the last of `writers`."""
    items, (*earlier, writer) = job.data.items, writers
    if first := writer.done:
        say(f"{current.name}: {first} of {len(items)} rows were done already.")
    if first == len(items):
        return
    roles.load(current.policy)
    _write_worker_list(folder, roles)  # with vLLM, each policy gets new ones
    notes = [itertools.islice(previous.notes(), first, None) for previous in earlier]
    size, started = _batch_size(roles), time.perf_counter()
    with ProgressBar(len(items), current.name) as bar:
        while batch := items.batch(writer.done, size):
            writer.add(
                current.work(roles, batch, [list(itertools.islice(pass_notes, len(batch))) for pass_notes in notes])
            )
            rate = (writer.done - first) / (time.perf_counter() - started)
            bar.show(writer.done, f"{current.name}: {writer.done}/{len(items)} rows", (len(items) - writer.done) / rate)
            done = writer.done + len(earlier) * len(items)
            for callback in callbacks:
                callback.on_step(
                    Report(done, {"pass": len(earlier), "rows_done": writer.done, "rows_per_second": rate})
                )


def _batch_size(roles: InferenceRoles) -> int:
    config: InferenceConfig = roles.config
    if config.batch_size:
        return config.batch_size
    if isinstance(config, SamplingJobConfig) and "policy" in roles.hardware:
        groups = max(1, config.rollout.batch_size // getattr(config, "num_generations", 1))
        return groups * (roles.hardware["policy"].workers // config.rollout.tensor_parallel_size)
    return _GIVEN_ROWS_PER_WORKER * (roles.hardware["reward"].workers if "reward" in roles.hardware else 1)
