"""The recipes that come with rloom. Wherever a config's file is named, a recipe's name will do."""

import os
from pathlib import Path

from rloom.errors import UserError, suggest

_PACKAGE = Path(__file__).parents[1]
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"


def recipe_names() -> list[str]:
    return sorted({file.stem for file in RECIPES.glob("*.yaml")} - {"runtime-env"})


def find_config(source: str | os.PathLike[str]) -> Path:
    """The user's own file goes first. A path that leads nowhere is never taken for a recipe, only offered one."""
    path, names = Path(os.path.expanduser(source)), recipe_names()  # noqa: PTH111 (it never raises)
    exists = os.path.lexists(path)
    if os.fspath(source) in names and (not exists or path.is_dir()):
        return RECIPES / f"{source}.yaml"
    if exists:
        return path
    if os.fspath(source) != path.stem:
        hint = f" For rloom's recipe, give only its name: `{path.stem}`." if path.stem in names else ""
        raise UserError(f"There is no file {path.absolute()}. Check the path.{hint}")
    raise UserError(
        f"There is no file or recipe `{source}`.{suggest(path.name, names)}\n"
        f"The recipes, in {RECIPES}, are {', '.join(names)}."
    )
