"""Loading the function that a `file.py:name` or `module:name` in the config names."""

import functools
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rloom.config.scoring import RewardFactory, RewardFunc, service_of
from rloom.errors import UserError, suggest

_IMPORTED: dict[str, int] = {}  # when each module's file was written


def pin(entry: RewardFunc, key: str = "reward_funcs") -> RewardFunc:
    """Check an entry as far as is possible without running it, and make a file's path absolute."""
    if isinstance(entry, RewardFactory):
        return RewardFactory(name=pin_name(entry.name, key), kwargs=entry.kwargs)
    return pin_name(entry, key) if isinstance(entry, str) and not service_of(entry) else entry


def pin_name(target: str, key: str = "reward_funcs") -> str:
    """Check the form of a `file.py:name` or `module:name`, and make a file's path absolute."""
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise UserError(f"`{key}` holds {target!r}. Write `file.py:name` or `module:name`.")
    if not place.endswith(".py"):
        return target
    file = Path(place).expanduser().resolve()
    if not file.is_file():
        raise UserError(f"`{key}`: there is no file {file}. Check the path.")
    return f"{file}:{name}"


def sources_of(entries: Iterable[RewardFunc]) -> dict[str, bytes]:
    """Read the files that the entries name, for workers on nodes that lack them."""
    names = (entry.name if isinstance(entry, RewardFactory) else entry for entry in entries if not service_of(entry))
    places = (name.rpartition(":")[0] for name in names if isinstance(name, str))
    return {place: Path(place).read_bytes() for place in places if place.endswith(".py")}


def load_function(
    entry: str | RewardFactory | Callable[..., Any],
    sources: Mapping[str, bytes] | None = None,
    key: str = "reward_funcs",
) -> Callable[..., Any]:
    """Return the reward function of an entry, calling its factory if it is one."""
    if callable(entry):
        return entry
    if isinstance(entry, str):
        return find_function(entry, key, sources)
    factory = find_function(entry.name, key, sources)
    try:
        function = factory(**entry.kwargs)
    except Exception as error:
        raise UserError(f"The reward factory {entry.name} failed:\n{users_traceback(error)}") from None
    if not callable(function):
        raise UserError(f"The reward factory {entry.name} returned a {type(function).__name__}, not a function.")
    return function


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def users_traceback(error: BaseException) -> str:
    """Format the traceback below rloom's own frame."""
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def find_function(
    target: str, key: str = "reward_funcs", sources: Mapping[str, bytes] | None = None
) -> Callable[..., Any]:
    """Import a `file.py:name` or `module:name`. A file's text in `sources` goes before that on disk."""
    place, _, name = target.rpartition(":")
    try:
        if place.endswith(".py"):
            module = _import_file(Path(place), (sources or {}).get(place) or Path(place).read_bytes())
        else:
            module = _import_module(place)
    except Exception as error:
        lines = traceback.format_exception_only(error)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == place]
        where = f" (line {frames[-1].lineno})" if frames else ""
        raise UserError(f"`{key}`: cannot import {place}{where}: {''.join(lines).strip()}") from None
    try:
        function = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UserError(f"`{key}`: {place} has no `{name}`.{suggest(name, dir(module))}") from None
    if not callable(function):
        raise UserError(f"`{key}`: {target} is a {type(function).__name__}, not a function.")
    return function


def _import_module(name: str) -> ModuleType:
    """Import a module, and reload it if its file has changed, as it may between two pipeline runs in a notebook."""
    module = importlib.import_module(name)
    file = Path(getattr(module, "__file__", None) or "")
    changed = file.stat().st_mtime_ns if file.is_file() else 0
    if _IMPORTED.setdefault(name, changed) != changed:
        module, _IMPORTED[name] = importlib.reload(module), changed
    return module


@functools.cache
def _import_file(file: Path, source: bytes) -> ModuleType:
    """Import a file once for each version, bypassing Python's bytecode cache, which misses an edit within a second."""
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # for the modules beside it
    name = f"rloom_reward_{len(sys.modules)}_{file.stem}"  # the file may be called `math.py`
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module
