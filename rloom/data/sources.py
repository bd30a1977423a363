"""Finding a data set's splits and rows, wherever it is stored."""

import glob
import gzip
import logging
import shutil
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

from rloom.data import folders
from rloom.data.disk_list import DiskList
from rloom.data.files import WantedColumns, json_rows, table_rows
from rloom.data.folders import FORMATS, format_of, source_label
from rloom.data.rows import LARGEST_ROW, BadRow, Row, too_large
from rloom.errors import UserError, first_line, suggest

log = logging.getLogger(__name__)

_PARQUET_ROWS_AT_ONCE = 64
_FILES_NAMED = 10
_PLAIN_CONFIG_KEYS = {"config_name", "data_files", "data_dir", "default"}


@dataclass(frozen=True)
class Part:
    """Rows that share a layout: a file, or a split of a `datasets` data set. They can be gone through several times."""

    name: str
    rows: Callable[[WantedColumns], Iterator[Row | BadRow]]
    files: Sequence[Path] = ()
    optional: bool = False  # unlike the other files of its folder, so it may be no data at all
    passed_over: Sequence[str] = ()  # on a job's first part: the files of its sources that the job does not read


@dataclass(frozen=True)
class Source:
    """A data set by split: a file, a pattern of files, a folder or a Hub data set."""

    name: str
    splits: dict[str, list[Part]]
    files: Sequence[Path] = ()  # all that may hold data, in a split or not

    def parts(self, split: str, key: str) -> list[Part]:
        """Return the parts of the split that the setting `key` names, or else those of the file of that name."""
        by_file = [part for parts in self.splits.values() for part in parts if source_label(part.name) == split]
        if not (parts := self.splits.get(split, by_file)):
            raise UserError(
                f"`{key}` is {split!r}, but {self.name} has only {', '.join(map(repr, self.splits))}."
                + suggest(split, self.splits)
            )
        return parts


def open_source(name: str, config: str | None) -> Source:
    """Open a file or a pattern of files (as the one split `train`), a folder, or a Hub data set."""
    path = Path(name).expanduser()
    if path.is_file():
        return Source(name, {"train": [_file_part(path)]})
    if files := _matching_files(path):
        return Source(name, {"train": list(map(_file_part, files))}, folders.may_hold_data(folders.matches(path)))
    _refuse_if_missing(name)
    if path.is_dir() and not any((path / file).exists() for file in ("state.json", "dataset_dict.json")):
        return _open_folder(path.absolute(), name, config)
    return Source(name, _dataset_parts(path, name, config, {}))


def with_files_passed_over(parts: list[Part], sources: Iterable[Source], others: Iterable[Part] = ()) -> list[Part]:
    """Note on the first of a job's `parts` which files of its sources neither they nor the `others` read.

    A file of one of the usual splits is no surprise. Any other is named in a warning.
    """
    read = {file.resolve() for part in (*parts, *others) for file in part.files}
    passed_over: dict[str, None] = {}
    for source in sources:
        unread = [file for file in source.files if file.resolve() not in read and str(file) not in passed_over]
        usual = [split for name, split in source.splits.items() if name in folders.USUAL_SPLITS]
        expected = {file.resolve() for split in usual for part in split for file in part.files}
        if surprising := [str(file) for file in unread if file.resolve() not in expected]:
            more = f" and {len(surprising) - _FILES_NAMED} more" if len(surprising) > _FILES_NAMED else ""
            log.warning(
                "These files are not read: %s%s. To read more, list them in `dataset_name`, or give a pattern.",
                *(", ".join(surprising[:_FILES_NAMED]), more),
            )
        passed_over |= dict.fromkeys(map(str, unread))
    return [replace(parts[0], passed_over=list(passed_over)), *parts[1:]]


def source_files(name: str) -> list[Path]:
    """List the files that a source's rows may come from; none for a Hub data set."""
    path = Path(name).expanduser()
    if files := [path] if path.is_file() else _matching_files(path):
        return files
    _refuse_if_missing(name)
    if path.is_dir() and (splits := folders.splits_by_name(path)):
        return [file for files in splits.values() for file in files]
    return folders.files_within(path)


def absolute_source(name: str) -> str:
    """Make a local source's path absolute, so that a run's `config.yaml` works from any directory."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() or _matching_files(path) else name


def dataset_part(dataset: Iterable[Any], name: str) -> Part:
    """Wrap a `datasets` split, or any iterable of rows, as a `Part`. What can be read only once is kept on disk."""
    if hasattr(dataset, "__len__"):
        return Part(name, lambda wanted: _dataset_rows(dataset, name, hasattr(dataset, "features")))

    @cache
    def stored() -> DiskList[Row | BadRow]:
        rows = DiskList[Row | BadRow]()
        for row in _dataset_rows(dataset, name, getattr(dataset, "features", None) is not None):
            rows.add(row)
        return rows

    return Part(name, lambda wanted: map(stored().__getitem__, range(len(stored()))))


def _open_folder(folder: Path, name: str, config: str | None) -> Source:
    """Open a folder of files. Text formats go through rloom's own readers, which leave values as they were written."""
    files = folders.may_hold_data(folders.files_within(folder))
    if splits := folders.splits_by_name(folder):
        return Source(name, {split: list(map(_file_part, paths)) for split, paths in splits.items()}, files)
    with _loading(folder, name):
        splits = {
            split: folders.may_hold_data(paths) for split, paths in folders.splits_by_hub_rules(folder, config).items()
        }
        has_options = any(each.keys() - _PLAIN_CONFIG_KEYS for each in folders.hub_configs(folder))
    readable = {split: kept for split, paths in splits.items() if (kept := folders.readable(paths))}
    formats = Counter(format_of(file) for paths in readable.values() for file in paths)
    endings = Counter(file.suffix for paths in splits.values() for file in paths)
    usual = max(formats, key=lambda ending: (formats[ending], -FORMATS.index(str(ending))), default=None)
    mostly_other = any(count > formats.total() for ending, count in endings.items() if ending in (".arrow", ".txt"))
    if has_options or mostly_other or set(formats) <= {".parquet"}:
        import datasets

        with _loading(folder, name):
            taken = datasets.load_dataset_builder(str(folder), config).config.data_files
        return Source(name, _dataset_parts(folder, name, config, taken), files)
    parts = {
        split: [replace(_file_part(file), optional=format_of(file) != usual) for file in paths]
        for split, paths in readable.items()
    }
    return Source(name, parts, files)


def _refuse_if_missing(name: str) -> None:
    path = Path(name).expanduser()
    looks_local = format_of(path) or name.startswith(("/", ".", "~")) or name.count("/") > 1 or glob.has_magic(name)
    if looks_local and not path.exists():
        hint = suggest(path.name, (sibling.name for sibling in path.parent.glob("*")), cutoff=0.8)
        raise UserError(f"There is no file or folder {path.absolute()}. Check the path.{hint}")


def _dataset_rows(dataset: Iterable[Any], name: str, from_arrow: bool) -> Iterator[Row | BadRow]:
    for number, values in enumerate(dataset):
        if not isinstance(values, dict):
            raise UserError(f"{name} must hold rows with named columns, not {type(values).__name__}. Pass one split.")
        origin = f"{name}, row {number}"
        yield too_large(origin) if _characters(values) > LARGEST_ROW else Row(origin, values, from_arrow=from_arrow)


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_characters, value.values()))
    if isinstance(value, list) and value and isinstance(value[0], str | dict | list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str | list) else 1


def _matching_files(pattern: Path) -> list[Path]:
    return list(filter(format_of, folders.matches(pattern)))


def _file_part(path: Path) -> Part:
    ending = format_of(path)
    if ending is None:
        raise UserError(f"Cannot tell the format of {path}. Give it one of the endings {', '.join(FORMATS)}.")
    if ending == ".parquet":
        return Part(str(path), lambda wanted: _dataset_rows(_parquet_rows(path), str(path), True), [path])
    return Part(str(path), partial(table_rows if ending in (".csv", ".tsv") else json_rows, path), [path])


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


def _dataset_parts(path: Path, name: str, config: str | None, files: dict[str, list[str]]) -> dict[str, list[Part]]:
    """Load a data set's splits with `datasets`. `files` are those that it reads for each, if they are local."""
    import datasets

    with _loading(path, name):
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            loaded = datasets.load_from_disk(str(path))
        else:
            loaded = datasets.load_dataset(str(path) if path.exists() else name, config)
    return {
        split: [replace(dataset_part(rows, f"{name} ({split})"), files=list(map(Path, files.get(split, []))))]
        for split, rows in (loaded if isinstance(loaded, dict) else {"train": loaded}).items()
    }


@contextmanager
def _loading(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Arrow, the Hub and `datasets` share no base class
        fix = "" if path.exists() else " It is no local path, so it was taken for a Hub id. Check it and your login."
        raise UserError(f"Cannot load the data set {name}: {first_line(error.__cause__ or error)}{fix}") from None
