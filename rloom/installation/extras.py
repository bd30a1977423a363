"""The optional dependencies, and the command that installs one."""

import importlib.util
import shlex
import sys
from typing import NamedTuple

from rloom.errors import UserError


class Extra(NamedTuple):
    module: str
    requirement: str  # as in pyproject.toml, which a checkout that is not installed has no metadata of


EXTRAS = {
    "quantization": Extra("bitsandbytes", "bitsandbytes>=0.50,<1"),
    "vllm": Extra("vllm", "vllm>=0.35,<0.36"),
    "s3": Extra("s3fs", "s3fs>=2026.9"),
    "math": Extra("math_verify", "trl[math_verify]"),
    "tensorboard": Extra("tensorboard", "tensorboard>=2.22,<3"),
    "wandb": Extra("wandb", "wandb>=0.32,<1"),
    "mlflow": Extra("mlflow", "mlflow-skinny>=3.18,<4"),
    "comet": Extra("comet_ml", "comet-ml>=3.59,<4"),
}


def is_installed(module: str) -> bool:
    """A plain folder does not count, such as the `wandb/` that earlier runs have left in the working directory."""
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.origin is not None


def require(extra: str, subject: str, remark: str = "") -> None:
    if not is_installed(EXTRAS[extra].module):
        raise missing(extra, subject, remark)


def missing(extra: str, subject: str, remark: str = "") -> UserError:
    """The command never names rloom itself, which on a package index would be a stranger's package."""
    python, has_pip = sys.executable, is_installed("pip")
    installer = [python, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "--python", python]
    command = shlex.join([*installer, EXTRAS[extra].requirement])
    return UserError(
        f"{subject} needs the extra `{extra}`, which is not installed. Run:\n  {command}\n{remark}".strip()
    )
