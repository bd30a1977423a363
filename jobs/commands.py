"""The table of commands. The CLI, pipelines, `rloom plan`, reports and the page of options all read it.

Jobs and reports are named as `module:name`, so that no command waits for another's imports.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from rloom.config.distill import DistillConfig
from rloom.config.dpo import DpoConfig
from rloom.config.grpo import GrpoConfig
from rloom.config.inference import EvaluateConfig, PrepareConfig, SampleConfig, ScoreConfig
from rloom.config.loading import ConfigSource
from rloom.config.reward import RewardConfig
from rloom.config.rloo import RlooConfig
from rloom.config.schema import CommandConfig, JobConfig
from rloom.config.sft import SftConfig
from rloom.report.page import ReportKind
from rloom.runs.reports import Result


@dataclass(frozen=True)
class Command:
    """A job that takes a config. Its memory needs follow from that config's class, in `rloom.planning.workloads`."""

    config: type[CommandConfig]
    purpose: str | None  # for `rloom --help`; None if it is only a stage of pipelines
    job: str  # its `run` function
    report: ReportKind

    def run(self, *sources: ConfigSource, **arguments: Any) -> Result:
        return resolve_name(self.job)(*sources, **arguments)


@dataclass(frozen=True)
class SupervisedCommand(Command):
    """A command whose `job` is a `SupervisedAlgorithm`, which `jobs.supervised` trains."""

    on_cluster: str = "jobs.supervised:start_and_run"  # starts the algorithm's roles, and trains it

    def run(self, *sources: ConfigSource, **arguments: Any) -> Result:
        return resolve_name("jobs.supervised:run")(self, *sources, **arguments)


_TABLE = [
    Command(
        RlooConfig,
        "Train a policy with RLOO.",
        "jobs.rloo:run",
        ReportKind("RLOO", "rloom.report.rloo:sections"),
    ),
    Command(
        GrpoConfig,
        "Train a policy with GRPO, DAPO, Dr. GRPO, GSPO, CISPO or SAPO.",
        "jobs.grpo:run",
        ReportKind("GRPO", "rloom.report.rloo:sections"),
    ),
    Command(
        DistillConfig,
        "Distil a teacher into a student, on the student's own samples.",
        "jobs.distill:run",
        ReportKind("Distillation", "rloom.report.distill:sections"),
    ),
    SupervisedCommand(
        DpoConfig,
        "Train a policy on preferences with DPO.",
        "rloom.algorithms.dpo.algorithm:Dpo",
        ReportKind("DPO", "rloom.report.dpo:sections"),
        "jobs.dpo:start_and_run",
    ),
    SupervisedCommand(
        RewardConfig,
        "Train a reward model on preferences.",
        "rloom.algorithms.reward_model.algorithm:RewardModelling",
        ReportKind("Reward model", "rloom.report.reward:sections"),
    ),
    SupervisedCommand(
        SftConfig,
        "Fine-tune a model on examples.",
        "rloom.algorithms.sft.algorithm:Sft",
        ReportKind("Fine-tuning", "rloom.report.sft:sections"),
    ),
    Command(
        ScoreConfig,
        "Score the responses that a data set holds.",
        "jobs.score:run",
        ReportKind("Scoring", "rloom.report.rows:score_sections"),
    ),
    Command(
        SampleConfig,
        "Keep the best of several responses to each prompt.",
        "jobs.sample:run",
        ReportKind("Rejection sampling", "rloom.report.rows:sample_sections"),
    ),
    Command(
        EvaluateConfig,
        "Compare policies and gold answers.",
        "jobs.evaluate:run",
        ReportKind("Evaluation", "rloom.report.evaluation:sections"),
    ),
    Command(
        PrepareConfig,
        None,
        "jobs.prepare:run",
        ReportKind("Prepared rows", "rloom.report.rows:prepare_sections"),
    ),
]

COMMANDS = {command.config.command: command for command in _TABLE}
SCHEMAS = {name: command.config for name, command in COMMANDS.items()}
JOB_SCHEMAS = {name: schema for name, schema in SCHEMAS.items() if issubclass(schema, JobConfig)}  # with workers
REPORTS = {name: command.report for name, command in COMMANDS.items()}
