"""Finding a data set's splits and rows, wherever it is stored."""

import glob
import gzip
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from rloom.data.files import WantedColumns, json_rows, table_rows
from rloom.data.rows import LARGEST_ROW, BadRow, Row, too_large
from rloom.errors import UserError, first_line, suggest

_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_PARQUET_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Part:
    """Rows that share a layout: a file, or a split of a `datasets` data set."""

    name: str
    rows: Callable[[WantedColumns], Iterator[Row | BadRow]]


@dataclass(frozen=True)
class Source:
    """A data set by split: a file, a pattern of files, a folder or a Hub data set."""

    name: str
    splits: dict[str, list[Part]]

    def parts(self, split: str, key: str) -> list[Part]:
        """Return the parts of the split that the setting `key` names."""
        if split not in self.splits:
            raise UserError(
                f"`{key}` is {split!r}, but {self.name} has only {', '.join(map(repr, self.splits))}."
                + suggest(split, self.splits)
            )
        return self.splits[split]


def open_source(name: str, config: str | None) -> Source:
    """Open a file or a pattern of files (as the one split `train`), a folder, or a Hub data set."""
    path = Path(name).expanduser()
    if files := [path] if path.is_file() else _matching_files(path):
        return Source(name, {"train": [_file_part(file) for file in files]})
    if path.is_dir() and not (path / "README.md").exists() and (splits := _split_files(path)):
        return Source(name, splits)
    _refuse_if_missing(name)
    loaded = _load_with_datasets(path, name, config)
    return Source(name, {split: [dataset_part(rows, f"{name} ({split})")] for split, rows in loaded.items()})


def source_files(name: str) -> list[Path]:
    """List the files that a source's rows may come from; none for a Hub data set."""
    path = Path(name).expanduser()
    if files := [path] if path.is_file() else _matching_files(path):
        return files
    _refuse_if_missing(name)
    if path.is_dir() and not (path / "README.md").exists() and (splits := _split_files(path)):
        return [Path(part.name) for parts in splits.values() for part in parts]
    inside = (file for file in path.rglob("*") if file.is_file())
    return sorted(file for file in inside if not any(part.startswith(".") for part in file.relative_to(path).parts))


def _refuse_if_missing(name: str) -> None:
    path = Path(name).expanduser()
    looks_local = _format(path) or name.startswith(("/", ".", "~")) or name.count("/") > 1 or glob.has_magic(name)
    if looks_local and not path.exists():
        hint = suggest(path.name, (sibling.name for sibling in path.parent.glob("*")), cutoff=0.8)
        raise UserError(f"There is no file or folder {path.absolute()}. Check the path.{hint}")


def absolute_source(name: str) -> str:
    """Make a local source's path absolute, so that a run's `config.yaml` works from any directory."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() or _matching_files(path) else name


def source_label(name: str) -> str:
    """Return a short name for metrics: `dev` for data/dev.jsonl.gz."""
    return re.sub(r"(\.(jsonl|ndjson|json|csv|tsv|parquet))?(\.gz)?$", "", Path(name).name, flags=re.IGNORECASE)


def dataset_part(dataset: Iterable[Any], name: str) -> Part:
    """Wrap a `datasets` split, or any iterable of rows, as a `Part`."""
    return Part(name, lambda wanted: _dataset_rows(dataset, name))


def _dataset_rows(dataset: Iterable[Any], name: str) -> Iterator[Row | BadRow]:
    for number, values in enumerate(dataset):
        if not isinstance(values, dict):
            raise UserError(f"{name} must hold rows with named columns, not {type(values).__name__}. Pass one split.")
        origin = f"{name}, row {number}"
        yield too_large(origin) if _characters(values) > LARGEST_ROW else Row(origin, values)


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_characters, value.values()))
    if isinstance(value, list) and value and isinstance(value[0], str | dict | list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str | list) else 1


def _format(path: Path) -> str | None:
    return next((ending for ending in _FORMATS if path.name.lower().removesuffix(".gz").endswith(ending)), None)


def _matching_files(pattern: Path) -> list[Path]:
    if pattern.exists() or not glob.has_magic(str(pattern)):
        return []
    root = Path(pattern.anchor)
    return sorted(file for file in root.glob(str(pattern.relative_to(root))) if _is_data_file(file))


def _is_data_file(file: Path) -> bool:
    return file.is_file() and _format(file) is not None and not file.name.startswith(".")


def _split_files(folder: Path) -> dict[str, list[Part]]:
    """Group a folder's files by the splits in their names, such as train-01.jsonl, train-02.jsonl and test.csv."""
    data_files = sorted(filter(_is_data_file, folder.iterdir()))
    files = {source_label(file.name): file for file in data_files}
    if len(files) < len(data_files):
        raise UserError(f"{folder} holds files that differ only in their endings. Name the one to read.")
    splits: dict[str, list[Part]] = {}
    for label, file in files.items():
        splits.setdefault(re.sub(r"[-_.]\d+(-of-\d+)?$", "", label), []).append(_file_part(file))
    return splits if {"train", "test"} & splits.keys() else {}


def _file_part(path: Path) -> Part:
    ending = _format(path)
    if ending is None:
        raise UserError(f"Cannot tell the format of {path}. Give it one of the endings {', '.join(_FORMATS)}.")
    if ending in (".csv", ".tsv"):
        return Part(str(path), partial(table_rows, path))
    if ending == ".parquet":
        return Part(str(path), lambda wanted: _dataset_rows(_parquet_rows(path), str(path)))
    return Part(str(path), lambda wanted: json_rows(path))


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    try:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if file.read(2) == b"\x1f\x8b":  # Parquet is read from its end, and gzip cannot seek
                file = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stack.enter_context(gzip.open(path)), file)
            table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            for batch in table.iter_batches(_PARQUET_ROWS_AT_ONCE, use_threads=False):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}") from None


def _load_with_datasets(path: Path, name: str, config: str | None) -> dict[str, Any]:
    import datasets

    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            loaded = datasets.load_from_disk(str(path))
        else:
            loaded = datasets.load_dataset(str(path) if path.exists() else name, config)
    except Exception as error:  # Arrow, the Hub and `datasets` share no base class
        fix = "" if path.exists() else " It is no local path, so it was taken for a Hub id. Check it and your login."
        raise UserError(f"Cannot load the data set {name}: {first_line(error.__cause__ or error)}{fix}") from None
    return dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
