"""The command line and the config of `rloom check`. Both are read past their faults, so that all can be named."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rloom.check.faults import Faults
from rloom.config.files import find_config
from rloom.config.flags import parse_flags
from rloom.config.loading import ConfigSource, load_config, merged_settings, read_yaml, takes
from rloom.config.schema import JobConfig
from rloom.errors import UserError, suggest

PURPOSE = "Show what a job would read and learn, and try its rewards, without Ray or weights."

Jobs = Mapping[str, type[JobConfig]]  # by command
Config = TypeVar("Config", bound=JobConfig)


def schema_of(jobs: Jobs, job: str) -> type[JobConfig]:
    if job not in jobs:
        raise UserError(f"There is no job `{job}` to check.{suggest(job, jobs)} The jobs are {', '.join(jobs)}.")
    return jobs[job]


def parse_check_flags(jobs: Jobs, arguments: Sequence[str]) -> list[Any]:
    """Parse the command line into the job's name and the sources of its config. Unknown keys are the last source."""
    if not arguments or {"-h", "--help"} & set(arguments):
        print(
            f"usage: rloom check JOB [--config FILE] [--key value ...]\n\n{PURPOSE}\n\n"
            f"JOB is one of {', '.join(jobs)}, and the flags are its own. `--num_print_samples N` sets how many rows "
            "a training job shows. It exits 2 if the job would stop, and names each cause."
        )
        raise SystemExit(0)
    job, *rest = arguments
    schema, flags, is_known = schema_of(jobs, job), [], True
    unknown: dict[str, None] = {}
    for word in rest:
        if flag := re.match(r"--([\w.-]+)", word):
            key = flag[1].replace("-", "_")
            is_known = key == "config" or takes(schema, key) or takes(schema, key.removeprefix("no_"))
            unknown |= {} if is_known else {key: None}
        flags += [word] * is_known
    return [job, *parse_flags(schema, flags, f"rloom check {job}", ""), unknown]


def load_valid_settings(schema: type[Config], sources: Sequence[ConfigSource], faults: Faults) -> Config | None:
    """Load a config without the keys that are at fault. None if what is left is no config."""
    settings: dict[str, Any] = {}
    for source in sources:
        with faults.collecting():
            values = read_yaml(find_config(source)) if isinstance(source, str | Path) else source
            for key, value in values.items() if isinstance(values, Mapping) else [(None, values)]:
                with faults.collecting():
                    settings |= merged_settings(schema, value if key is None else {key: value})
    try:
        return load_config(schema, settings)
    except UserError as error:
        problems = str(error).splitlines()
    faults.add(*problems)
    invalid = {named[1] for problem in problems if (named := re.match(r"`([\w.]+)`", problem))}
    try:
        return load_config(schema, {key: value for key, value in settings.items() if key not in invalid})
    except UserError:  # such as for a key that is required
        return None
