"""Finding a data set's splits and rows, wherever it is stored."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rloom.data.files import Row, json_rows, table_rows
from rloom.errors import UserError, first_line, suggest

_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

Rows = Callable[[], Iterator[Row]]


@dataclass(frozen=True)
class Source:
    name: str
    splits: dict[str, Rows]

    def rows(self, split: str, key: str) -> Iterator[Row]:
        """The rows of the split that the setting `key` names."""
        if split not in self.splits:
            raise UserError(
                f"`{key}` is {split!r}, but {self.name} has only {', '.join(map(repr, self.splits))}."
                + suggest(split, self.splits)
            )
        return self.splits[split]()


def open_source(name: str, config: str | None, expected: Collection[str]) -> Source:
    """A file (as the one split `train`), a folder, or a Hub data set. A table's header names an `expected` column."""
    path = Path(name).expanduser()
    if path.is_file():
        return Source(name, {"train": partial(_file_rows, path, expected)})
    if path.is_dir() and not (path / "README.md").exists() and (files := _split_files(path)):
        return Source(name, {split: partial(_file_rows, file, expected) for split, file in files.items()})
    if not path.exists() and (_format(path) or name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise UserError(f"There is no file or folder {path.absolute()}. Check the path.")
    splits = _load_with_datasets(path, name, config)
    return Source(name, {split: partial(dataset_rows, rows, f"{name} ({split})") for split, rows in splits.items()})


def dataset_rows(dataset: Iterable[Any], name: str) -> Iterator[Row]:
    for number, values in enumerate(dataset):
        if not isinstance(values, dict):
            raise UserError(f"{name} must hold rows with named columns, not {type(values).__name__}. Pass one split.")
        yield Row(f"{name}, row {number}", values)


def _format(path: Path) -> str | None:
    return next((ending for ending in _FORMATS if path.name.lower().removesuffix(".gz").endswith(ending)), None)


def _split_files(folder: Path) -> dict[str, Path]:
    """The files of a folder that holds one per split, such as train.jsonl and test.jsonl."""
    files = [file for file in sorted(folder.iterdir()) if _format(file) and not file.name.startswith(".")]
    splits = {file.name.partition(".")[0]: file for file in files}
    return splits if len(splits) == len(files) and {"train", "test"} & splits.keys() else {}


def _file_rows(path: Path, expected: Collection[str]) -> Iterator[Row]:
    ending = _format(path)
    if ending is None:
        raise UserError(f"Cannot tell the format of {path}. Give it one of the endings {', '.join(_FORMATS)}.")
    if ending == ".parquet":
        return dataset_rows(_load_parquet(path), str(path))
    return table_rows(path, expected) if ending in (".csv", ".tsv") else json_rows(path)


def _load_parquet(path: Path) -> Iterable[Any]:
    import datasets

    try:
        return datasets.Dataset.from_parquet(str(path))
    except Exception as error:  # Arrow and `datasets` share no base class
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error.__cause__ or error)}") from None


def _load_with_datasets(path: Path, name: str, config: str | None) -> dict[str, Any]:
    import datasets

    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            loaded = datasets.load_from_disk(str(path))
        else:
            loaded = datasets.load_dataset(str(path) if path.exists() else name, config)
    except Exception as error:
        fix = "" if path.exists() else " It is no local path, so it was taken for a Hub id. Check it and your login."
        raise UserError(f"Cannot load the data set {name}: {first_line(error.__cause__ or error)}{fix}") from None
    return dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
