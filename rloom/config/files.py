"""Config files: finding one, which may be a recipe that comes with rloom, and parsing its YAML within limits."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from rloom.errors import UserError, suggest

LARGEST_CONFIG = 2**18  # characters
_DEEPEST = 32
_MOST_VALUES = 100_000  # with aliases written out

_PACKAGE = Path(__file__).parents[1]
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"


class _StrictLoader(yaml.SafeLoader):
    """A YAML loader that refuses duplicate keys. PyYAML would silently let the last one win."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, origin: str) -> Any:
    """Parse the YAML of a config file or a flag, within limits that no real config comes near."""
    if len(text) > LARGEST_CONFIG:
        raise UserError(f"{origin} is over the limit of {LARGEST_CONFIG:,} characters. Is it a config?")
    try:
        _check_extent(text, origin)
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # YAML takes a password that starts with `*` or `!` for one of these.
        problem = re.sub(r"(alias|tag|tag handle) ['\"].*", r"\1. Put the value in quotes", str(error.problem))
        raise UserError(f"{origin}{line}: not valid YAML: {problem}.") from None
    except (yaml.YAMLError, ValueError) as error:  # ValueError: an impossible date, say
        raise UserError(f"{origin}: not valid YAML: {error}") from None


def _check_extent(text: str, origin: str) -> None:
    """Measure the document from its events, before anything is built: aliases can make a short one enormous."""
    anchored: dict[str | None, tuple[int, int]] = {}  # values and depth
    unclosed: list[tuple[str | None, int, int]] = [(None, 0, 0)]
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            anchored[event.anchor] = (1, _DEEPEST)  # an alias within its own anchor nests without end
            unclosed.append((event.anchor, 1, 0))
            values, depth = 0, 0
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values, depth = unclosed.pop()
            anchored[anchor] = values, depth = values, depth + 1
        else:
            values, depth = anchored.get(event.anchor, (1, 0)) if isinstance(event, yaml.AliasEvent) else (1, 0)
        anchor, held, deepest = unclosed[-1]
        unclosed[-1] = (anchor, held + values, max(deepest, depth))
        if len(unclosed) - 1 + depth > _DEEPEST:
            raise UserError(f"{origin} nests deeper than the limit of {_DEEPEST} levels. Flatten it.")
        if held + values > _MOST_VALUES:
            raise UserError(f"{origin} holds more than the limit of {_MOST_VALUES:,} values, counting its aliases.")


def recipe_names() -> list[str]:
    return sorted({file.stem for file in RECIPES.glob("*.yaml")} - {"runtime-env"})


def find_config(source: str | os.PathLike[str]) -> Path:
    """The path of a config file, or of the recipe with that name.

    The user's own file goes first. A path that does not exist is never taken for a recipe, though the error may suggest
    one.
    """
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
