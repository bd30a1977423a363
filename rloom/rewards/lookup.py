"""Loading the function that a `file.py:name` or `module:name` in the config names."""

import functools
import importlib
import importlib.util
import inspect
import logging
import os
import sys
import traceback
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rloom.config.scoring import RewardFactory, RewardFunc, RewardService, service_of
from rloom.config.secrets import redacted, resolved_arguments, variables_in
from rloom.errors import UserError, suggest
from rloom.rewards.imports import Modules, add_folder, local_modules, serve, unlisted_modules

log = logging.getLogger(__name__)


class Sources(dict[str, bytes]):
    """The files of some functions by path, and what else workers need from the coordinator to load them.

    It travels as an argument, so that no secret shows in a runtime environment or in Ray's logs.
    """

    def __init__(self) -> None:
        self.modules: Modules = {}  # the local ones that they import
        self.variables: dict[str, str] = {}  # of the environment, which their factories' arguments name


def pin(entry: RewardFunc, key: str = "reward_funcs") -> RewardFunc:
    """Check an entry as far as is possible without running it, and make a file's path absolute."""
    if isinstance(entry, RewardFactory):
        return RewardFactory(name=pin_name(entry.name, key), kwargs=entry.kwargs)
    if isinstance(entry, RewardService) and (tokenizer := entry.tokenizer_name_or_path):
        from rloom.models.spec import absolute_if_local  # it imports transformers

        return entry.model_copy(update={"tokenizer_name_or_path": absolute_if_local(tokenizer)})
    return pin_name(entry, key) if isinstance(entry, str) and not service_of(entry) else entry


def pin_name(target: str, key: str = "reward_funcs") -> str:
    """Check the form of a `file.py:name` or `module:name`, and make a file's path absolute."""
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise UserError(f"`{key}` holds {redacted(target)!r}. Write `file.py:name` or `module:name`.")
    if not place.endswith(".py"):
        return target
    file = Path(place).expanduser().resolve()
    if not file.is_file():
        raise UserError(f"`{key}`: there is no file {file}. Check the path.")
    return f"{file}:{name}"


def sources_of(entries: Iterable[RewardFunc]) -> Sources:
    """Read the entries' files, local modules and variables, for workers on nodes that lack them or have others."""
    sources = Sources()
    for entry in entries:
        if isinstance(entry, RewardFactory):
            sources.variables |= {name: os.environ[name] for name in variables_in(entry.kwargs) if name in os.environ}
        target = entry.name if isinstance(entry, RewardFactory) else entry
        if not isinstance(target, str) or service_of(target):
            continue
        if (place := target.rpartition(":")[0]).endswith(".py"):
            sources[place] = Path(place).read_bytes()
        for name, module in local_modules(target).items():
            if (first := sources.modules.setdefault(name, module)).source != module.source:
                raise UserError(
                    f"The reward functions import two modules called `{name}`, {first.path} and {module.path}, and "
                    "Python would give them all the first. Rename one."
                )
    return sources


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
    arguments = resolved_arguments(entry.name, entry.kwargs, sources.variables if isinstance(sources, Sources) else {})
    try:
        function = factory(**arguments)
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
    """Format the traceback below rloom's own frame, without the secrets that users' functions were given."""
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    return redacted("".join(traceback.format_exception(type(error), error, frames)).rstrip())


def find_function(
    target: str, key: str = "reward_funcs", sources: Mapping[str, bytes] | None = None
) -> Callable[..., Any]:
    """Import a `file.py:name` or `module:name`. The texts in `sources` go before those on disk."""
    place, _, name = target.rpartition(":")
    modules = sources.modules if isinstance(sources, Sources) else local_modules(target)
    if serve(modules):
        _import_file.cache_clear()
    imported_before = set(sys.modules)
    try:
        if place.endswith(".py"):
            add_folder(Path(place).parent)
            module = _import_file(Path(place), (sources or {}).get(place) or Path(place).read_bytes())
        else:
            module = importlib.import_module(place)
    except Exception as error:
        lines = traceback.format_exception_only(error)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == place]
        where = f" (line {frames[-1].lineno})" if frames else ""
        raise UserError(f"`{key}`: cannot import {place}{where}: {redacted(''.join(lines).strip())}") from None
    finally:
        if sources is None:  # this is the user's own process, where a later import must see later edits
            serve({})
    if unlisted := unlisted_modules(sys.modules.keys() - imported_before - {module.__name__}, modules):
        log.warning(
            "%s imports %s in a way that rloom cannot follow, so a resume will not notice an edit there, and each node "
            "uses its own copy. A plain `import` mends that.",
            place,
            ", ".join(unlisted),
        )
    try:
        function = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UserError(f"`{key}`: {place} has no `{name}`.{suggest(name, dir(module))}") from None
    if not callable(function):
        raise UserError(f"`{key}`: {target} is a {type(function).__name__}, not a function.")
    return function


@functools.cache
def _import_file(file: Path, source: bytes) -> ModuleType:
    """Import a file once for each version, bypassing Python's bytecode cache, which misses an edit within a second."""
    # The file may be called `math.py`. Its name is the same in every process, so that its objects can be pickled.
    name = f"rloom_reward_{zlib.crc32(bytes(file) + source):08x}_{file.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module
