"""The only imports of names that are free to move. When one moves, edit this file, and none of the tests."""

from pathlib import Path

from rloom.algorithms.rl.health import HealthMonitor
from rloom.pipeline.stages import stage_folder
from rloom.runs.resuming import training_fingerprints as fingerprints


def stage_folder_name(config):
    """That of a pipeline's stage with these settings and the name `stage`."""
    return stage_folder(Path(), "stage", config).name


def training_fingerprints(config):
    """The settings' share of `identity` and of `yardstick` in progress/training.json."""
    return fingerprints(config, {})


def warnings_of_steps(config, metrics):
    """The kinds that an RLOO run raises, given each step's metrics."""
    watch = HealthMonitor(config)
    return [alarm.kind for step, row in enumerate(metrics, 1) for alarm in watch.after_step(step, row)]


def warnings_of_evaluations(config, evaluations):
    """The same, given each evaluation's training scores and its judges' scores by name."""
    watch = HealthMonitor(config)
    return [alarm.kind for step, own in enumerate(evaluations) for alarm in watch.after_evaluation(step, *own)]
