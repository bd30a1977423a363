"""The command line of `rloom plan`: a job, its own flags, and those that describe a cluster."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field, ValidationError

from rloom.config.flags import parse_flags
from rloom.config.schema import JobConfig
from rloom.config.section import Section
from rloom.errors import UserError, suggest
from rloom.planning.supply import GPU_KINDS, find_gpu

Jobs = Mapping[str, type[JobConfig]]  # by command


class ClusterSettings(Section):
    """The flags of `rloom plan` that describe a cluster."""

    nodes: int | None = Field(None, ge=1, le=4096)
    """Nodes of a cluster to plan for, in place of the present one. [1, with `--gpus_per_node`]"""
    gpus_per_node: int | None = Field(None, ge=0, le=128)
    """GPUs on each of them."""
    gpu: str | None = None
    """The kind of GPU, such as A100 or H200, for its speed and its memory. [the present kind, or else H100's speed]"""
    gpu_memory: float | None = Field(None, ge=0.001)
    """GiB of each GPU."""
    host_memory: float | None = Field(None, ge=0.001)
    """GiB of each node."""


def schema_of(jobs: Jobs, job: str) -> type[JobConfig]:
    """Return the config class of the command `job`."""
    if job not in jobs:
        raise UserError(f"There is no job `{job}` to plan.{suggest(job, jobs)} The jobs are {', '.join(jobs)}.")
    return jobs[job]


def cluster_settings(values: Mapping[str, Any]) -> ClusterSettings:
    """Validate the cluster's flags. Raises a `UserError` that names the flag at fault."""
    try:
        settings = ClusterSettings.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(f"`--{detail['loc'][0]}` is {detail['input']!r}: {detail['msg']}.") from None
    if settings.nodes and settings.gpus_per_node is None:
        raise UserError("`--nodes` describes a cluster, so it needs `--gpus_per_node` too. For CPU nodes, give 0.")
    if settings.gpu is not None and find_gpu(settings.gpu) is None:
        known = ", ".join(kind.name for kind in GPU_KINDS)
        raise UserError(f"`--gpu` is {settings.gpu!r}, which the planner does not know. Give the nearest of {known}.")
    return settings


def parse_plan_flags(jobs: Jobs, arguments: Sequence[str]) -> list[Any]:
    """Parse the command line into the job's name, the cluster's settings, and then the sources of the job's config."""
    if {"-h", "--help"} & set(arguments):
        print(_usage(jobs))
        raise SystemExit(0)
    job, *rest = arguments if arguments and not arguments[0].startswith("-") else ["rloo", *arguments]
    schema, words = schema_of(jobs, job), iter(rest)
    cluster, flags = {}, []
    for word in words:
        flag = re.fullmatch(r"--([\w-]+)(?:=(.*))?", word)
        if flag and (key := flag[1].replace("-", "_")) in ClusterSettings.model_fields:
            cluster[key] = next(words, "") if flag[2] is None else flag[2]
        else:
            flags.append(word)
    return [job, cluster, *parse_flags(schema, flags, "rloom plan", "")]


def _usage(jobs: Jobs) -> str:
    return "\n".join(
        [
            "usage: rloom plan [JOB] [--config FILE] [--key value ...]\n",
            "Show a job's placement, memory and step time. It reads only model configs, and starts nothing.\n",
            f"  {'JOB':<19}One of {', '.join(jobs)}. [rloo]",
            f"  {'--config FILE':<19}The job's YAML file. `rloom JOB --help` lists its keys, which are flags here too.",
            *(
                f"  {'--gpu NAME' if key == 'gpu' else f'--{key} N':<19}{field.description}"
                for key, field in ClusterSettings.model_fields.items()
            ),
            "\nThe present cluster is that of RAY_ADDRESS, or else this machine. A job that does not fit exits 2.",
        ]
    )
