"""Show what a job would read and learn, and try its rewards, without Ray or weights.

The job is prepared exactly as it would be. If that fails, its parts are tried apart, so that all faults are named.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from jobs import inference, training
from jobs.commands import COMMANDS, JOB_SCHEMAS, SupervisedCommand
from jobs.evaluate import Evaluation
from jobs.sample import RejectionSampling
from jobs.score import Scoring
from rloom.check.faults import Faults, held_warnings
from rloom.check.flags import load_valid_settings, schema_of
from rloom.config.distill import DistillConfig
from rloom.config.inference import InferenceConfig, SamplingJobConfig
from rloom.config.loading import ConfigSource, changed
from rloom.config.rloo import RlooConfig
from rloom.config.roles import ComparingConfig
from rloom.config.schema import JobConfig, TrainingConfig
from rloom.config.scoring import ScoringConfig, eval_reward_config
from rloom.data.reader import Reader
from rloom.data.rows import RowCounts
from rloom.data.splits import find_split, find_splits
from rloom.evaluation import comparison, scoring, selection
from rloom.integrations.requirements import check_requirements
from rloom.records import Prompt
from rloom.runs.terminal import say

if TYPE_CHECKING:
    from rloom.check.inputs import JobInputs

_ROWS_SHOWN = 3
_PROMPTS_KEPT = 100
_INFERENCE_JOBS: dict[str, tuple[Any, Any]] = {
    "score": (Scoring, scoring.reading),
    "sample": (RejectionSampling, selection.reading),
    "evaluate": (Evaluation, comparison.reading),
}


def run(job: str, *sources: ConfigSource) -> None:
    """Check the command `job` with these settings. Raises a `UserError` that names whatever would stop it."""
    faults = Faults()
    if config := load_valid_settings(schema_of(JOB_SCHEMAS, job), sources, faults):
        # Torch takes seconds to import, and a mistake in the config should not wait for it.
        from rloom.check.display import show
        from rloom.check.rewards import try_rewards

        with held_warnings() as warnings:
            inputs = _prepare_or_diagnose(config, faults)
            with faults.collecting():
                inputs = inputs.with_episode()
            trials = [trial for each in _scoring_configs(config) for trial in try_rewards(each, inputs, faults)]
        show(inputs, trials, [warning for warning in warnings if not faults.mentions(warning)])
    faults.raise_if_any()
    say(f"Nothing that was checked would stop `rloom {job}`. `rloom plan` shows whether it fits your GPUs.", "bold")


def _prepare_or_diagnose(config: JobConfig, faults: Faults) -> JobInputs:
    with faults.collecting():
        check_requirements(config)
    has_folder = False
    with faults.collecting():
        if isinstance(config, TrainingConfig):
            config, has_folder = training.load_settings(type(config), config), True
        elif isinstance(config, InferenceConfig):
            config, has_folder = inference.load_settings(type(config), [config], ()), True
    with faults.collecting():
        return _prepare(config, faults if has_folder else None)

    _find_models(config, faults)
    inputs = None
    with faults.collecting():
        inputs = _prepare(_with_fewer_causes_to_stop(config), None)
    inputs = inputs or _read_without_a_model(config, faults)
    for row_counts in inputs.row_counts.values() if not config.skip_bad_rows else ():
        faults.add_bad_rows(row_counts)
    return inputs


def _prepare(config: JobConfig, faults: Faults | None) -> JobInputs:
    """Do all that the job does before it connects to Ray. Without `faults`, leave its folder and its judge out."""
    from jobs import rloo, supervised
    from rloom.algorithms.rl.setup import prepare
    from rloom.check import inputs
    from rloom.runs.resuming import check_same_run

    command, count = COMMANDS[config.command], getattr(config, "num_print_samples", _ROWS_SHOWN)
    if isinstance(config, InferenceConfig):
        job = _INFERENCE_JOBS[config.command][0](config)
        if faults is not None:
            with faults.collecting():
                check_same_run(Path(str(config.output_dir)), job.setup.config, job.data.run_fingerprint)
            with faults.collecting():
                job.check()
        return inputs.inference_inputs(job.setup, job.data, count)
    if isinstance(command, SupervisedCommand):
        algorithm = resolve_name(command.job)(config)
        resolved, sources = algorithm.setup.config, supervised.fingerprint_sources(algorithm)
        found = inputs.supervised_inputs(algorithm, count)
    else:
        assert isinstance(config, RlooConfig)
        setup, data = prepare(config)
        resolved, sources, found = (
            setup.config,
            rloo.fingerprint_sources(setup, data),
            inputs.rl_inputs(setup, data, count),
        )
    if faults is not None:
        with faults.collecting():
            training.finished(resolved, sources)
    return found


def _scoring_configs(config: JobConfig) -> Iterator[ScoringConfig]:
    if isinstance(config, ScoringConfig):
        yield config
    if isinstance(config, RlooConfig):
        yield eval_reward_config(config)


def _with_fewer_causes_to_stop(config: JobConfig) -> JobConfig:
    """Return the config without what is checked apart: its rewards, its reference, and stopping at a bad row."""
    changes: dict[str, Any] = {"skip_bad_rows": True}
    for each in _scoring_configs(config):
        changes |= {f"{each.role}_model_name_or_path": None, f"{each.role}_funcs": []}
    if isinstance(config, DistillConfig):
        changes |= {
            "teacher_model_name_or_path": config.model_name_or_path,
            "teacher_model_revision": config.model_revision,
        }
    elif isinstance(config, ComparingConfig):
        changes["reference.model_name_or_path"] = None
    return changed(config, changes)


def _find_models(config: JobConfig, faults: Faults) -> None:
    """Look up each model that the config names."""
    from rloom.models.spec import PolicySpec, find_model
    from rloom.rewards.spec import find_reward_model

    named = {
        "model_name_or_path": (getattr(config, "model_name_or_path", None), getattr(config, "model_revision", None))
    }
    if isinstance(config, SamplingJobConfig) and config.command != "sample":
        named = {f"policies.{p.name}": (p.model_name_or_path, p.model_revision) for p in config.sampled_policies()}
    if isinstance(config, DistillConfig):
        named["teacher_model_name_or_path"] = config.teacher_model_name_or_path, config.teacher_model_revision
    elif isinstance(config, ComparingConfig):
        named["reference.model_name_or_path"] = config.reference.model_name_or_path, None
    policies = []
    for key, (name, revision) in named.items():
        with faults.collecting():
            if name is not None:
                model = find_model(name, key, revision, config.trust_remote_code)
                policies.append(PolicySpec(model, model.tokenizer_places))
    for each in _scoring_configs(config):
        with faults.collecting():
            if each.reward_model_name_or_path:
                find_reward_model(each, True, next(iter(policies), None))


def _reader(config: JobConfig) -> Reader:
    if isinstance(config, InferenceConfig):
        return _INFERENCE_JOBS[config.command][1](config).reader
    if isinstance(command := COMMANDS[config.command], SupervisedCommand):
        return resolve_name(command.job).reader(config.columns)
    return Reader.of_prompts(config.columns)


def _read_without_a_model(config: JobConfig, faults: Faults) -> JobInputs:
    """Read each of the job's files by itself, for the faults that need no tokenizer."""
    import numpy as np

    from rloom.check.inputs import JobInputs

    assert isinstance(config, TrainingConfig | InferenceConfig)
    row_counts, parts = RowCounts(skips_bad_rows=True), []
    prompts: list[Prompt] = []
    reader = _reader(config)
    names = config.dataset_name if isinstance(config.dataset_name, list) else [config.dataset_name]
    for name in names:
        with faults.collecting():
            alone = config.model_copy(update={"dataset_name": name, "eval_steps": 0})
            parts += find_splits(alone).train if isinstance(alone, TrainingConfig) else find_split(alone, ["train"])
    if isinstance(config, TrainingConfig) and config.eval_dataset_name:
        with faults.collecting():
            parts += itertools.chain(*find_splits(config, []).held_out.values())
    for part in parts:
        with faults.collecting():
            for _, _, example in reader.walk([part], row_counts):
                if reader.keeps_rows and len(prompts) < _PROMPTS_KEPT:
                    prompts.append(Prompt(example.number, example.prompt, np.empty(0, np.int32), example.columns))
    columns = {name: True for prompt in prompts for name in prompt.columns}
    counts = {"input": row_counts} if row_counts.read else {}
    return JobInputs(counts, prompts=prompts, held_out_prompts=prompts, columns=columns, is_prepared=False)


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("check")
