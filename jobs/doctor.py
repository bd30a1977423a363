"""Test this machine or cluster. Each check has processes of its own, and a time limit."""

from __future__ import annotations

import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group

from actors import doctor
from actors.doctor import AllReduceActor, Device, ParityActor, WeightSyncActor, findings_of, on_node, plan_on
from cluster.autoscaling import Deadline, WaitLimits, grow_to
from cluster.connection import connect
from cluster.failures import RecoverableError
from cluster.group import WorkerGroup
from cluster.nodes import cluster_resources, free_gpus
from cluster.pool import WorkerPool
from cluster.worker import Worker
from jobs.doctor_runs import RunActor, Site
from rloom import __version__
from rloom.doctor.checks import CHECKS, DoctorConfig, Settings
from rloom.doctor.results import Case, Finding, Findings, Result, checks_to_retry, settings_for, show
from rloom.errors import RunError, UserError, first_line
from rloom.records import to_json
from rloom.runs.folder import choose_folder
from rloom.runs.terminal import say, show_messages
from rloom.storage import write_atomic

RESULTS = "doctor.json"
_LINKS, _RUNS = ("all_reduce", "weight_sync"), ("job", "vllm")
_WAIT_LIMITS = WaitLimits(held=30, growth=900)

Groups = Sequence[WorkerGroup]


def run(config: DoctorConfig | None = None) -> list[Result]:
    """Run the checks, print their table and write `doctor.json`. Raises `RunError` if one has failed."""
    config = config or DoctorConfig()
    show_messages()
    file = _results_file(config.output_dir)
    with connect():
        doctor_run = _DoctorRun(config, _find_cluster(config), file)
        say(f"Testing {doctor_run.cluster}. The results go to {file}")
        chosen = [name for name in CHECKS if name in config.checks]
        try:
            # The links' speed is measured with nothing beside them, and the runs reserve devices of their own.
            doctor_run.run([name for name in chosen if name not in (*_LINKS, *_RUNS)])
            doctor_run.run([name for name in chosen if name in _LINKS])
            for name in (name for name in chosen if name in _RUNS):
                doctor_run.run([name])
        finally:
            if results := doctor_run.results:
                show(results)
    say(f"The full results are in {file}")
    if failed := [result.check for result in results if result.status == "failed"]:
        raise RunError(f"{len(failed)} of {len(results)} checks failed: {', '.join(failed)}.")
    return results


def _results_file(output_dir: str | None) -> Path:
    try:
        folder = choose_folder(output_dir, "doctor")
    except UserError:
        if output_dir is not None:
            raise
        folder = Path(tempfile.mkdtemp(prefix="rloom-doctor-"))  # as under `ray job submit`, whose folder will vanish
    if (folder / RESULTS).exists():
        raise UserError(f"{folder} already holds {RESULTS}, which rloom will not overwrite. Set another `output_dir`.")
    return folder / RESULTS


@dataclass(frozen=True)
class _Cluster:
    """The part of the cluster that is tested."""

    devices: Sequence[Device]
    nodes: int  # how many take workers
    main_node: Device  # the one with most of the GPUs
    site: Site

    @property
    def gpus(self) -> int:
        return sum("GPU" in device for device in self.devices)

    def __str__(self) -> str:
        devices = f"{self.gpus} GPU{'s' * (self.gpus > 1)}" if self.gpus else "the CPUs"
        return f"{devices} of {self.nodes} node{'s' * (self.nodes > 1)}"


def _find_cluster(config: DoctorConfig) -> _Cluster:
    if config.gpus and cluster_resources().gpus < config.gpus and not grow_to(config.gpus, Deadline(_WAIT_LIMITS)):
        raise UserError(f"`gpus` is {config.gpus}, and the cluster has {cluster_resources().gpus}. Lower it.")
    free, whole = free_gpus(), cluster_resources().gpus
    nodes = sorted((node for node in ray.nodes() if node["NodeID"] in free), key=lambda node: -free[node["NodeID"]])
    if not nodes:
        raise UserError("The cluster has no node that takes workers. Add one, or give `--gpus` to have it grow.")
    gpus = config.gpus or sum(free.values())
    if whole and not gpus:
        raise UserError(f"Other jobs hold all {whole} GPUs. Run it again when one is free.")
    if gpus < whole and not config.gpus:
        say(f"Other jobs hold GPUs, so only {gpus} of the cluster's {whole} are tested.")

    main = on_node(nodes[0])
    # On a lone node without GPUs, two processes stand in for two devices.
    devices = [{"GPU": 1.0}] * gpus or [on_node(node) for node in nodes] * (2 if len(nodes) == 1 else 1)
    if len(nodes) == 1 or config.output_dir:
        site = Site(gpus or len(nodes), config.output_dir and str(Path(config.output_dir).expanduser().resolve()))
    else:
        main_devices = [main | {"GPU": 1.0}] * min(gpus, free[nodes[0]["NodeID"]]) or [main]
        site = Site(len(main_devices), devices=main_devices)
    return _Cluster(devices, len(nodes), main, site)


@dataclass(frozen=True)
class _Task:
    """One attempt at a check."""

    result: Result
    roles: Mapping[str, tuple[type[Worker], Sequence[int]]]  # each one's actors, and their devices' numbers
    findings: Callable[[Groups, float], Findings]  # from the roles' groups, and the seconds that are left
    timeout: float
    turn: threading.Lock | None = None  # held once the workers have started


class _DoctorRun:
    """Runs checks on a cluster, and records their results as they come."""

    def __init__(self, config: DoctorConfig, cluster: _Cluster, file: Path) -> None:
        self._config, self.cluster, self._file = config, cluster, file
        self._results: dict[str, Result] = {}
        self._recording, self._measuring = threading.Lock(), threading.Lock()
        self._is_interrupted = False

    @property
    def results(self) -> list[Result]:
        return [self._results[name] for name in CHECKS if name in self._results]

    def run(self, checks: Sequence[str]) -> None:
        """Run these checks side by side.

        One that fails along with a check that it builds on runs again, with the settings that avoid that failure.
        """
        due = {name: settings_for(name, self.results) for name in checks}
        while due:
            tasks = [self._task(Result(name, settings), number) for number, (name, settings) in enumerate(due.items())]
            self._run_together([task for task in tasks if task])
            due = {name: settings for name, settings in checks_to_retry(self.results).items() if name in checks}

    def _task(self, result: Result, number: int) -> _Task | None:
        """Make the task for a check. Returns None if the check cannot run here, and records it as skipped."""
        name, config, cluster = result.check, self._config, self.cluster
        all_devices, timeout = range(len(cluster.devices)), config.timeout
        if CHECKS[name].device not in (None, "GPU" if cluster.gpus else "CPU"):
            self._record(result.add(Finding("skipped", "Only CPUs use it." if cluster.gpus else "It needs a GPU.")))
            return None
        if name == "all_reduce" and len(all_devices) == 1:
            self._record(result.add(Finding("skipped", "It needs two GPUs.")))
            return None
        if name == "nodes":
            return _Task(result, {}, lambda _, seconds: doctor.nodes(seconds), timeout)
        if name == "all_reduce":
            roles: dict[str, tuple[type[Worker], Sequence[int]]] = {name: (AllReduceActor, all_devices)}
            return _Task(result, roles, lambda groups, _: doctor.all_reduce(*groups), timeout, self._measuring)
        if name == "weight_sync":
            # One receiver shares the sender's GPU, since that takes another transport.
            receivers = all_devices if cluster.gpus else all_devices[1:]
            roles = {"sender": (WeightSyncActor, [0]), "receiver": (WeightSyncActor, receivers)}
            return _Task(result, roles, lambda groups, _: doctor.weight_sync(*groups), timeout, self._measuring)
        if name in _RUNS:
            # A worker that hangs is then named by the run itself, before the run is ended.
            settings: Settings = result.ran_with | {"hang_timeout": timeout}
            settings |= config.vllm_settings if name == "vllm" else {}
            roles = {name: (RunActor, [len(all_devices)])}
            return _Task(result, roles, lambda groups, left: self._small_run(groups[0], left, settings), 2 * timeout)
        roles = {name: (ParityActor, all_devices if name == "zero" else [number % len(all_devices)])}
        return _Task(result, roles, lambda groups, left: findings_of(groups[0], left, name, result.ran_with), timeout)

    def _small_run(self, group: WorkerGroup, seconds: float, settings: Settings) -> Findings:
        site, before = self.cluster.site, set(placement_group_table())
        try:
            yield from findings_of(group, seconds, group.role, settings, site)
        finally:
            # If its coordinator was ended, Ray would keep the run's devices reserved until this job ends.
            for key in set(placement_group_table()) - before:
                if key.endswith(ray.get_runtime_context().get_job_id()):
                    remove_placement_group(PlacementGroup(ray.PlacementGroupID(bytes.fromhex(key))))
        if site.devices and group.role == "job":
            yield Case("")
            yield Finding("skipped", "The run stayed on one node. Give a shared `--output_dir` to have it span all.")

    def _run_together(self, tasks: Sequence[_Task]) -> None:
        roles = {role: entry for task in tasks for role, entry in task.roles.items()}
        pool = WorkerPool({role: actor for role, (actor, _) in roles.items()}, {}, _WAIT_LIMITS.held)
        plan = plan_on(
            [*self.cluster.devices, self.cluster.main_node], {role: devices for role, (_, devices) in roles.items()}
        )
        with ExitStack() as stack:
            # Most of a check's time goes into imports, which keep a core busy.
            at_once = max(2, int(cluster_resources().cpus) // self.cluster.nodes // 2)
            threads = stack.enter_context(ThreadPoolExecutor(at_once))
            stack.callback(pool.release)
            if roles and not pool.reserve(plan, _WAIT_LIMITS):
                raise UserError(f"Other jobs hold some of {self.cluster}. Run it again later, or lower `--gpus`.")
            try:
                list(threads.map(lambda task: self._try(task, pool), tasks))
            except BaseException:
                self._is_interrupted = True
                raise

    def _try(self, task: _Task, pool: WorkerPool) -> None:
        result, groups, start = task.result, [pool.groups[role] for role in task.roles], time.monotonic()
        limit = _TimeLimit(task.timeout, groups)
        try:
            result.add(Case("as its workers start", avoided_by={}))
            with limit:
                if groups:
                    pool.start(task.roles)
                    result.where = str(groups[0].infos[0].node) + f" ({groups[0].infos[0].device})"
            result.add(Case(""))
            with task.turn or nullcontext(), limit:
                for entry in task.findings(groups, limit.seconds_left):
                    result.add(entry)
        except Exception as error:
            result.add(Finding("failed", limit.explain(error)))
        finally:
            for group in groups:
                group.kill()
        result.seconds = time.monotonic() - start
        if not self._is_interrupted:
            self._record(result)

    def _record(self, result: Result) -> None:
        with self._recording:
            self._results[result.check] = result
            unfinished = [name for name in self._config.checks if name not in self._results]
            record = {"rloom": __version__, "tested": str(self.cluster), "unfinished": unfinished}
            self._file.parent.mkdir(parents=True, exist_ok=True)
            write_atomic(self._file, to_json(record | {"checks": [r.as_json() for r in self.results]}, 2).encode())
            say(f"{result.check}: {result.status}. {result.summary}")


class _TimeLimit:
    """Kills the groups' workers when time is up, which ends any wait for them. It counts only while it is open."""

    def __init__(self, seconds: float, groups: Groups) -> None:
        self._seconds, self._groups = seconds, groups
        self.seconds_left, self._is_up = seconds, False

    def __enter__(self) -> None:
        self._opened, self._closed = time.monotonic(), threading.Event()
        threading.Thread(target=self._enforce, args=(self._closed,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.seconds_left -= time.monotonic() - self._opened

    def explain(self, error: Exception) -> str:
        if self._is_up:
            return f"It did not end within {self._seconds:g} s (`--timeout`). The log may show where it stood."
        if type(error) is RecoverableError:
            return f"Its process crashed, and the log may show where. {error}"
        if isinstance(error, RunError | UserError):
            return str(error)
        return f"{type(error).__name__}: {first_line(error)}\n{''.join(traceback.format_exception(error)).strip()}"

    def _enforce(self, closed: threading.Event) -> None:
        while not closed.wait(1 if self._is_up else self.seconds_left):  # again, for workers that were yet to start
            self._is_up = True
            for member in (member for group in self._groups for member in group.members):
                ray.kill(member.actor)


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("doctor")
