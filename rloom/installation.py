"""What is installed beside rloom: missing extras, imports to keep out, and packages that shadow rloom's own."""

import importlib.util
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from rloom.errors import UserError

TRACKER_MODULES = ("comet_ml", "mlflow", "trackio", "wandb")

PACKAGES = ("jobs", "actors", "cluster", "rloom")


class Extra(NamedTuple):
    """An optional dependency: the module that shows it is installed, and the requirement that installs it."""

    module: str
    requirement: str  # as in pyproject.toml, which a checkout that is not installed has no metadata of


EXTRAS = {
    "quantization": Extra("bitsandbytes", "bitsandbytes>=0.50,<1"),
    "vllm": Extra("vllm", "vllm>=0.35,<0.36"),
    "s3": Extra("s3fs", "s3fs>=2026.9"),
    "math": Extra("math_verify", "math-verify>=0.9,<1"),
    "tensorboard": Extra("tensorboard", "tensorboard>=2.22,<3"),
    "wandb": Extra("wandb", "wandb>=0.32,<1"),
    "mlflow": Extra("mlflow", "mlflow-skinny>=3.18,<4"),
    "comet": Extra("comet_ml", "comet-ml>=3.59,<4"),
    "trackio": Extra("trackio", "trackio>=0.47,<1"),
}


def is_installed(module: str) -> bool:
    """Whether a module can be imported.

    A plain folder does not count, such as the `wandb/` that earlier runs have left in the working directory.
    """
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.origin is not None


def require(extra: str, subject: str, remark: str = "") -> None:
    """Raise a `UserError` if the extra that `subject` needs is not installed."""
    if not is_installed(EXTRAS[extra].module):
        raise missing(extra, subject, remark)


def missing(extra: str, subject: str, remark: str = "") -> UserError:
    """The error for a missing extra, with the command that installs it.

    The command never names rloom itself, which on a package index would be a stranger's package.
    """
    python, has_pip = sys.executable, is_installed("pip")
    installer = [python, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "--python", python]
    command = shlex.join([*installer, EXTRAS[extra].requirement])
    return UserError(
        f"{subject} needs the extra `{extra}`, which is not installed. Run:\n  {command}\n{remark}".strip()
    )


@contextmanager
def hidden(*names: str) -> Iterator[None]:
    """Make imports of these modules fail within the block."""
    modules: dict[str, Any] = sys.modules
    imported = {name: modules[name] for name in names if name in modules}
    modules.update(dict.fromkeys(names))  # None makes an import fail
    try:
        yield
    finally:
        for name in names:
            modules.pop(name, None)
        modules.update(imported)


def kept_out(*names: str) -> AbstractContextManager[None]:
    """Like `hidden`, but modules that have been imported already stay as they are."""
    return hidden(*(name for name in names if name not in sys.modules))


def without_trackers() -> AbstractContextManager[None]:
    """Keep the trackers' clients from being imported, as DeepSpeed and TRL's helpers would do in every worker.

    That slows each start, and Comet's patches torch and sets up its own error reporting.
    """
    return kept_out(*TRACKER_MODULES)


def check_not_shadowed(search_path: Sequence[str]) -> None:
    """Raise a `UserError` if a user's module or package would be imported in place of one of rloom's.

    A folder without `__init__.py` shadows nothing. Nor does another copy of rloom, such as a checkout.
    """
    for name in PACKAGES:
        spec = PathFinder.find_spec(name, list(search_path))
        if spec is None or spec.origin is None:
            continue
        is_package = spec.submodule_search_locations is not None
        path = Path(spec.origin).parent if is_package else Path(spec.origin)
        if not (path.parent / "rloom" / "__main__.py").is_file():
            unless = " or remove its `__init__.py`," if is_package else ""
            raise UserError(
                f"Your {'package' if is_package else 'module'} {path} shadows rloom's own package `{name}`: the job "
                f"or its workers would import yours. Rename it,{unless} or run from a folder that does not hold it."
            )
