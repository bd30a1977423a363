"""What can be seen of a run or a config from outside, and how it is compared with the release's."""

import hashlib
import json
import math
import re
from functools import reduce
from pathlib import Path

import pytest
from safetensors import safe_open

from tests import tiny

_TIMES = re.compile(r"(time|busy|idle)/.*|step_time|train_time|tokens_per_second")


def read(file):
    return tiny.read_jsonl(file) if file.suffix == ".jsonl" else json.loads(file.read_text("utf-8"))


def setting(config, key):
    """The value of a dotted key, as JSON has it."""
    return json.loads(json.dumps(reduce(getattr, key.split("."), config), default=dict))


def assert_holds(actual, expected, where=""):
    """`actual` has all that `expected` has, up to rounding, and perhaps more keys. Times are not compared."""
    if isinstance(expected, dict):
        for key in (key for key in expected if not _TIMES.fullmatch(key)):
            assert key in actual, f"{where} lacks {key}"
            assert_holds(actual[key], expected[key], f"{where}[{key}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for number, pair in enumerate(zip(actual, expected, strict=True)):
            assert_holds(*pair, f"{where}[{number}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-4), where
    elif expected is None:  # which is also how JSON has NaN
        assert actual is None or (isinstance(actual, float) and math.isnan(actual)), where
    else:
        assert actual == expected, where


def assert_has_names(folder, released, after=0):
    present = names_in(folder, after)
    assert set(released) - set(present) == set()
    assert [(path, name) for path, names in released.items() for name in names if name not in present[path]] == []


def names_in(folder, after=0):
    """A finished run's files, each with the keys or the tensor names in it. Only steps past `after` count."""
    last = max(folder.glob("checkpoints/step-*"), key=lambda own: int(own.name[5:]), default=None)
    names = {}
    for file in sorted(file for file in folder.rglob("*") if file.is_file()):
        path = file.relative_to(folder)
        if path.parts[0] != "checkpoints" or file.parent == last:
            names[path.as_posix()] = sorted(_names_in_file(file, after))
    return names


def _names_in_file(file, after):
    if file.suffix == ".safetensors":
        with safe_open(file, "np") as tensors:
            return {*tensors.keys(), *(f"metadata > {key}" for key in tensors.metadata() or ())}
    if file.suffix == ".jsonl":
        return _keys([row for row in read(file) if row.get("step", after + 1) > after])
    is_from_transformers = file.parent.name == "final" and file.name != "reward_model.json"
    return _keys(read(file)) if file.suffix == ".json" and not is_from_transformers else set()


def _keys(value):
    if isinstance(value, dict):
        return {*value, *(f"{key} > {inner}" for key, item in value.items() for inner in _keys(item))}
    return set().union(*map(_keys, value)) if isinstance(value, list) else set()


def stages_in(result):
    """Of a pipeline: each stage's folder name, with the checksum of its rows."""
    folders = [Path(stage["folder"]) for stage in result.summary["stages"].values()]
    return {own.name: hashlib.sha256((own / "results.jsonl").read_bytes()).hexdigest() for own in folders}


def parameters_of(signature):
    """Each one's kind, and its default if it has one."""
    return {
        name: own.kind.name + ("" if own.default is own.empty else f" = {own.default!r}")
        for name, own in signature.parameters.items()
    }
