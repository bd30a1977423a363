"""rloom's packages have common names, and Python takes the first that it finds."""

from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from rloom.errors import UserError

PACKAGES = ("jobs", "actors", "cluster", "rloom")


def check_not_shadowed(search_path: Sequence[str]) -> None:
    """A folder without `__init__.py` shadows nothing. Nor does another copy of rloom, such as a checkout."""
    for name in PACKAGES:
        spec = PathFinder.find_spec(name, list(search_path))
        if spec is None or spec.origin is None:
            continue
        is_package = spec.submodule_search_locations is not None
        found = Path(spec.origin).parent if is_package else Path(spec.origin)
        if not (found.parent / "rloom" / "installation").is_dir():
            unless = " or remove its `__init__.py`," if is_package else ""
            raise UserError(
                f"Your {'package' if is_package else 'module'} {found} shadows rloom's own package `{name}`: the job "
                f"or its workers would import yours. Rename it,{unless} or run from a folder that does not hold it."
            )
