"""The one loop of the jobs that train nothing. A job says what it does with a batch of rows; this keeps its place."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from rloom.config.inference import DrawingConfig, InferenceConfig
from rloom.config.loading import Config, ConfigSource, dump_config, load_config
from rloom.data.json_files import read_json
from rloom.report.writing import reporting
from rloom.runs import progress
from rloom.runs.folder import RUN_RECORD, RunFolder, choose_folder, lock_folder
from rloom.runs.ledger import Batch, Ledger
from rloom.runs.reports import Callback, Report, Result
from rloom.runs.requirements import check_requirements
from rloom.runs.terminal import ProgressBar, say, show_messages

if TYPE_CHECKING:
    from actors.inference import InferenceRoles
    from cluster.group import WorkerGroup
    from rloom.inference.items import Item
    from rloom.inference.setup import Data, Setup

_GIVEN_ROWS_PER_WORKER = 64


@dataclass(frozen=True)
class Pass:
    """Once through all rows. `work` also gets, for each earlier pass, its notes on the same rows."""

    name: str
    work: Callable[[InferenceRoles, list[Item], list[list[Any]]], Batch]
    policy: int | None = None  # to load first
    files: Sequence[str] = ()


class Job(Protocol):
    setup: Setup
    data: Data

    def passes(self) -> Sequence[Pass]: ...

    def check(self) -> None:
        """Whatever else can be found wrong before a worker starts."""

    def summarise(self, notes: Iterator[Any]) -> dict[str, Any]:
        """From the last pass's notes."""

    def show(self, summary: Mapping[str, Any]) -> None: ...


def settings_of(
    schema: type[Config], sources: Iterable[ConfigSource], reward_funcs: Sequence[Callable[..., Any]]
) -> Config:
    show_messages()
    settings = load_config(schema, *sources, {"reward_funcs": list(reward_funcs)} if reward_funcs else {})
    check_requirements(settings)
    folder = choose_folder(settings.output_dir, settings.run_name or settings.command, RUN_RECORD)
    return settings.model_copy(update={"output_dir": str(folder)})


def run(job: Job, callbacks: Sequence[Callback]) -> Result:
    from actors.inference import start_workers
    from cluster.connection import connect

    folder = Path(str(job.setup.config.output_dir))
    progress.check_same_run(folder, job.data.identity)
    if summary := progress.finished_summary(folder, job.passes()[-1].files):
        say(f"The run in {folder} has finished already, and stays as it is.")
        job.show(summary)
        return Result(str(folder), summary)
    job.check()
    with connect(), start_workers(job.setup, len(job.data.items)) as workers:
        return run_on(workers, job, callbacks)


def run_on(workers: Mapping[str, WorkerGroup], job: Job, callbacks: Sequence[Callback] = ()) -> Result:
    """Go on, with started workers, from wherever the run's folder has got to."""
    from actors.inference import InferenceRoles

    roles = InferenceRoles(job.setup, workers)
    config = roles.config
    precisions = {"dtype": config.dtype, "reward.dtype": config.reward.dtype}
    with lock_folder(Path(str(config.output_dir)), RUN_RECORD) as folder:
        say(f"Run folder: {folder.path}")
        progress.start_or_resume(folder, job.data.identity, precisions)
        folder.write_config(dump_config(config))
        _list_workers(folder, roles)
        with reporting(folder):  # only now is the folder known to be this run's
            roles.check_folder(folder.path / "workers.json")
            ledgers: list[Ledger] = []
            for number, current in enumerate(job.passes()):
                ledgers.append(progress.open_ledger(folder, number, current.files))
                _work_through(job, roles, folder, current, ledgers, callbacks)
            items = job.data.items
            folder.write_json("summary.json", items.tally.accounts(items.rows) | job.summarise(ledgers[-1].notes()))
            summary = read_json(folder.path / "summary.json")
            job.show(summary)
            say(f"The rows are in {folder.path / 'results.jsonl'}")
    return Result(str(folder.path), summary)


def _list_workers(folder: RunFolder[Path], roles: InferenceRoles) -> None:
    folder.write_json("workers.json", [asdict(worker) for worker in roles.workers])


def _work_through(
    job: Job,
    roles: InferenceRoles,
    folder: RunFolder[Path],
    current: Pass,
    ledgers: list[Ledger],
    callbacks: Sequence[Callback],
) -> None:
    items, (*earlier, ledger) = job.data.items, ledgers
    if first := ledger.done:
        say(f"{current.name}: {first} of {len(items)} rows were done already.")
    if first == len(items):
        return
    roles.load(current.policy)
    _list_workers(folder, roles)  # with vLLM, each policy gets new ones
    notes = [itertools.islice(own.notes(), first, None) for own in earlier]
    size, started = _batch_size(roles), time.perf_counter()
    with ProgressBar(len(items), current.name) as bar:
        while batch := items.batch(ledger.done, size):
            ledger.add(current.work(roles, batch, [list(itertools.islice(own, len(batch))) for own in notes]))
            rate = (ledger.done - first) / (time.perf_counter() - started)
            bar.show(ledger.done, f"{current.name}: {ledger.done}/{len(items)} rows", (len(items) - ledger.done) / rate)
            done = ledger.done + len(earlier) * len(items)
            for callback in callbacks:
                callback.on_step(
                    Report(done, {"pass": len(earlier), "rows_done": ledger.done, "rows_per_second": rate})
                )


def _batch_size(roles: InferenceRoles) -> int:
    config: InferenceConfig = roles.config
    if config.batch_size:
        return config.batch_size
    if isinstance(config, DrawingConfig) and "policy" in roles.hardware:
        groups = max(1, config.rollout.batch_size // getattr(config, "num_generations", 1))
        return groups * (roles.hardware["policy"].workers // config.rollout.tensor_parallel_size)
    return _GIVEN_ROWS_PER_WORKER * (roles.hardware["reward"].workers if "reward" in roles.hardware else 1)
