"""The dependency groups in pyproject.toml that say what a GPU machine with no network needs."""

import ast
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rloom.installation import PACKAGES

ROOT = Path(__file__).parents[3]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
CARRIED, IMAGE = (set(PROJECT["dependency-groups"][name]) for name in ("offline", "gpu-image"))
FIX = "add them to the dependency group `offline`, and to what is carried to GPU machines"


def with_requirements(requirements):
    """Without extras. The only one is Ray's `default`, for the dashboard, which a private Ray does not start."""
    found, waiting = set(), [Requirement(requirement) for requirement in requirements]
    while waiting:
        if (name := canonicalize_name(waiting.pop().name)) not in found:
            found.add(name)
            required = map(Requirement, metadata.requires(name) or [])
            waiting += [each for each in required if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


def test_every_dependency_is_carried_or_in_the_image():
    needed = with_requirements(PROJECT["project"]["dependencies"])
    assert needed - CARRIED - with_requirements(IMAGE) == set(), FIX


def test_all_that_is_carried_is_needed_and_pinned():
    pinned = {canonicalize_name(line.partition("==")[0]) for line in (ROOT / "constraints.txt").read_text().split()}
    assert CARRIED - (pinned & with_requirements(PROJECT["project"]["dependencies"])) == set()


def test_the_commands_the_benchmarks_and_collecting_the_tests_import_nothing_else():
    """`pytest -m gpu` imports every test file, so one that needs more has to use `pytest.importorskip`."""
    ours, available = {*PACKAGES, "benchmarks", "tests"}, CARRIED | with_requirements(IMAGE)
    providers, lacking = metadata.packages_distributions(), {}
    for file in (file for folder in ours for file in (ROOT / folder).rglob("*.py")):
        for node in ast.parse(file.read_bytes()).body:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
            for module in {name.partition(".")[0] for name in names} - ours - sys.stdlib_module_names:
                if available.isdisjoint(map(canonicalize_name, providers.get(module, []))):
                    lacking[file.relative_to(ROOT).as_posix()] = module
    # These are imported only by those who ask for a tracker, a browser or vLLM, or within a kernel's trial.
    optional = (
        *(f"rloom/integrations/{name}.py" for name in ("comet", "mlflow", "tensorboard", "trackio", "wandb")),
        "rloom/models/head_kernels.py",
        "rloom/rollout/paged_kernels.py",
        "benchmarks/long_report.py",
        "tests/real_vllm/cpu_",
        "tests/real_vllm/h100_",
    )
    assert {file: module for file, module in lacking.items() if not file.startswith(optional)} == {}, FIX
