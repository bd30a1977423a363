"""Fingerprints: the settings that decide a run's results, with each local file's checksum in place of its path.

They hold no secret, and any two secrets count as the same.
"""

import hashlib
import importlib.machinery
import inspect
import os
import re
import sysconfig
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

from rloom.config.loading import as_written
from rloom.config.scoring import RewardFactory, RewardService
from rloom.config.secrets import comparable, with_variables_fingerprinted
from rloom.config.section import INCIDENTAL, Section
from rloom.data.files import read_json
from rloom.data.sources import source_files
from rloom.records import digest
from rloom.rewards.imports import local_modules

Fingerprint = dict[str, Any]
Kind = Literal["model", "data", "function", "argument"]
Look = Callable[[str, str], str]  # from a key and the model, data or function that it names, to its fingerprint

VERSION = {"fingerprint_version": 2}  # stored beside fingerprints

_KINDS: dict[str, Kind] = {
    "kwargs": "argument",
    "dataset_name": "data",
    "eval_dataset_name": "data",
    "reward_funcs": "function",
    "eval_reward_funcs": "function",
    "compute_metrics": "function",
    "advantage_func": "function",
    "loss_func": "function",
    "function": "function",
    "tools": "function",
    "environment_factory": "function",
}
_IMPORTS = " imports "  # in a key, between that of some functions and the name of a module
# Large weights are read at this many places, since reading all of a big model would take minutes at every start.
_WEIGHTS, _PLACES, _BYTES_PER_PLACE = (".safetensors", ".bin"), 4096, 2**16


def kind_of(key: str) -> Kind | None:
    """Return what a config key names, or None if it is a plain setting."""
    return "model" if key.endswith("_path") else _KINDS.get(key)


def content_of(key: str, name: str) -> str:
    """Return a checksum of the local files that `name` stands for. A name on the Hub stands for itself."""
    kind = kind_of(key)
    if kind == "data":
        files = source_files(name)
        return _checksum(files, named=len(files) > 1) if files else name
    if kind == "model":
        files = _model_files(Path(name).expanduser())
        return _checksum(files, named=len(files) > 1) if files else name
    place, _, function = name.rpartition(":")
    file = Path(place).expanduser() if place.endswith(".py") else _users_module(place)
    return f"{_checksum([file], named=False)}:{function}" if file and file.is_file() else name


def fingerprint_of(
    config: Section, look: Look = content_of, keeps: Callable[[Sequence[Any]], bool] = lambda marks: True
) -> Fingerprint:
    """Return the settings that decide a run's results, by dotted key. `keeps` filters them by their fields' marks.

    Keys at their defaults are left out, so a key that a later release adds changes no fingerprint.
    """
    fingerprint: Fingerprint = {}
    for key, field in type(config).model_fields.items():
        value = getattr(config, key)
        if INCIDENTAL in field.metadata or value == field.default or not keeps(field.metadata):
            continue
        if isinstance(value, Section):
            fingerprint |= {f"{key}.{name}": inner for name, inner in fingerprint_of(value, look).items()}
        else:
            fingerprint[key] = _fingerprint_value(value, key, look)
            fingerprint |= _imports(key, value) if kind_of(key) == "function" else {}
    return comparable(fingerprint)


def stored_fingerprint(record: Mapping[str, Any], key: str, imports: Fingerprint) -> Fingerprint:
    """Return the fingerprint under `key` in a run's record or a checkpoint's state, as this version would make it.

    The first release stored secrets, and knew nothing of imports. Its runs are taken to have had those of `imports`.
    Nor did it note that an adapter which it went on training was DoRA's.
    """
    unknown = imports_in(imports) | {name: value for name, value in imports.items() if name == "use_dora"}
    return dict(comparable(_without_own_code(record[key]))) | (unknown if is_from_first_release(record) else {})


def _without_own_code(value: Any) -> Any:
    """Drop the checksum that the first release gave a callable of rloom's own, which now counts by its name."""
    if isinstance(value, dict):
        return {key: _without_own_code(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_own_code, value))
    return own[1] if isinstance(value, str) and (own := re.fullmatch(r"(rloom\.[\w.]+:\w+) \w{24}", value)) else value


def is_from_first_release(record: Mapping[str, Any]) -> bool:
    return not VERSION.keys() <= record.keys()


def imports_in(fingerprint: Fingerprint) -> Fingerprint:
    """Return the checksums of imported modules in a fingerprint."""
    return {key: value for key, value in fingerprint.items() if _IMPORTS in key}


def changed_keys(old: Fingerprint, new: Fingerprint) -> list[str]:
    return [key for key in old | new if old.get(key) != new.get(key)]


def differences(old: Fingerprint, new: Fingerprint) -> str:
    """Describe how two fingerprints differ, in a line for each key. Each line starts with its line break."""

    def shown(fingerprint: Fingerprint, key: str) -> str:
        return str(fingerprint[key])[:300] if key in fingerprint else "unset"

    return "".join(f"\n  {key}: {shown(old, key)} -> {shown(new, key)}" for key in changed_keys(old, new))


def _imports(key: str, entries: Any) -> Fingerprint:
    """Return a checksum of each local module that the functions under this key import."""
    checksums: Fingerprint = {}
    entries = list(entries.values()) if isinstance(entries, dict) else entries
    for entry in entries if isinstance(entries, list) else [entries]:
        function = entry.name if isinstance(entry, RewardFactory) else entry
        if isinstance(function, RewardService) or (isinstance(function, str) and "://" in function):
            continue
        named = function.rpartition(":")[0] if isinstance(function, str) else None
        for name, module in local_modules(function).items():
            if module.source is not None and not (name == named and _users_module(name)):  # `content_of` has that one
                checksums.setdefault(key + _IMPORTS + name, f"sha256:{hashlib.sha256(module.source).hexdigest()[:16]}")
    return checksums


def _fingerprint_value(value: Any, key: str, look: Look, name: str = "") -> Any:
    """Fingerprint the value of `key`, or a part of it that has this `name` in a mapping."""
    if isinstance(value, RewardService):
        settings = fingerprint_of(value, look)
        return settings if len(settings) > 1 else value.url
    if isinstance(value, RewardFactory):
        return {"name": look(key, value.name), "kwargs": _fingerprint_value(value.kwargs, "kwargs", look)}
    if isinstance(value, Section):
        return fingerprint_of(value, look)
    if isinstance(value, Mapping):
        return {str(inner): _fingerprint_value(item, key, look, str(inner)) for inner, item in value.items()}
    if isinstance(value, list | tuple):
        return [_fingerprint_value(item, key, look, name) for item in value]
    if inspect.isfunction(value) and value.__module__.startswith("rloom."):  # like one that the config names
        return as_written(value)
    if key == "environment_factory" and inspect.isclass(made := getattr(value, "func", value)):  # it may be a `partial`
        members = {name: member for name, member in inspect.getmembers(made) if name[:2] != "__" or name == "__init__"}
        return f"{made.__qualname__} {digest([_state_of(value), _state_of(members)]).hex()}"
    if callable(value):
        return f"{as_written(value)} {digest(_state_of(value)).hex()}"
    kind = kind_of(key)
    if kind == "argument" and isinstance(value, str | os.PathLike):
        if os.path.isfile(value):  # noqa: PTH113 (it never raises)
            return _checksum([Path(value)], named=False)
        return with_variables_fingerprinted(name, os.fspath(value))
    if isinstance(value, str):
        return look(key, value) if kind and kind != "argument" and "://" not in value else value
    return value if isinstance(value, int | float | None) else str(value)


def _state_of(value: Any, depth: int = 6) -> Any:
    """Describe a callable by its code and the plain values that it is bound to. Other objects count by their class."""
    if isinstance(value, str | int | float | os.PathLike | None):
        return str(value)
    if not depth:
        return type(value).__qualname__
    if isinstance(value, partial):
        parts: Iterable[Any] = (value.func, value.args, value.keywords)
    elif inspect.ismethod(value):
        parts = (value.__func__, value.__self__)
    elif inspect.isfunction(value):
        bound = inspect.getclosurevars(value)
        parts = (value.__code__, value.__defaults__, value.__kwdefaults__, bound.nonlocals, bound.globals)
    elif inspect.iscode(value):
        return [value.co_code.hex(), value.co_names, _state_of(value.co_consts, depth)]
    elif isinstance(value, Mapping):
        parts = [part for item in value.items() for part in item]
    elif isinstance(value, set | frozenset):
        return sorted(str(_state_of(item, depth - 1)) for item in value)
    elif isinstance(value, list | tuple):
        parts = value
    elif callable(value) and not inspect.isclass(value) and not inspect.isbuiltin(value):
        parts = (type(value).__qualname__, type(value).__call__, *getattr(value, "__dict__", {}).values())
    else:
        return getattr(value, "__name__", type(value).__qualname__)
    return [_state_of(part, depth - 1) for part in parts]


def _model_files(path: Path, with_base: bool = True) -> list[Path]:
    if not path.is_dir():
        return [path] if path.is_file() else []  # a chat template
    files = sorted(file for file in path.iterdir() if file.is_file() and file.name[0] != "." and file.suffix != ".md")
    if with_base and (adapter := path / "adapter_config.json") in files:
        base = read_json(adapter).get("base_model_name_or_path")
        files += _model_files(Path(str(base)).expanduser(), with_base=False) if base else []
    return files


def _users_module(name: str) -> Path | None:
    """Find the file of a user's module without running it.

    An installed package has none here: it goes by its name, as a model on the Hub does.
    """
    spec, parts = None, name.split(".")
    for depth in range(len(parts) if parts[0] != "rloom" else 0):
        places = spec.submodule_search_locations or [] if spec else None
        if (spec := importlib.machinery.PathFinder.find_spec(parts[depth], places)) is None:
            return None
    if spec is None or spec.origin is None:
        return None
    installed = any(
        Path(spec.origin).is_relative_to(sysconfig.get_path(key)) for key in ("stdlib", "purelib", "platlib")
    )
    return None if installed else Path(spec.origin)


def _checksum(files: Iterable[Path], named: bool) -> str:
    total = hashlib.sha256()
    for file in files:
        status = file.stat()
        state = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        total.update(file.name.encode(errors="replace") * named + _file_checksum(file.resolve(), state))
    return f"sha256:{total.hexdigest()[:16]}"


@lru_cache(maxsize=1024)
def _file_checksum(path: Path, state: tuple[int, ...]) -> bytes:
    size = state[0]
    with path.open("rb") as file:
        if path.suffix not in _WEIGHTS or size <= _PLACES * _BYTES_PER_PLACE:
            return hashlib.file_digest(file, "sha256").digest()
        total = hashlib.sha256(str(size).encode())
        for place in range(_PLACES):
            file.seek(place * (size - _BYTES_PER_PLACE) // (_PLACES - 1))
            total.update(file.read(_BYTES_PER_PLACE))
        return total.digest()
