"""Which files of a folder or a pattern hold data, and to which split each belongs."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

# Of two files that differ only in their endings, the earlier here is read.
FORMATS = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")

_SHARD = re.compile(r"([-_. ]?(part|shard))?[-_. ]?\d+(-of-\d+(-[0-9a-f]+)?)?$")
_NO_DATA = re.compile(
    r"(?i)(readme|licen[sc]e)[^.]*(\.txt|\.rst)?|dataset_infos?\.json|_success|thumbs\.db|desktop\.ini"
    r"|.*\.(md|py|pyc|ipynb)"
)
USUAL_SPLITS = ("train", "test", "validation", "dev")


def format_of(path: Path) -> str | None:
    return next((ending for ending in FORMATS if path.name.lower().removesuffix(".gz").endswith(ending)), None)


def source_label(name: str) -> str:
    """Return a short name for metrics: `dev` for data/dev.jsonl.gz."""
    return re.sub(r"(\.(jsonl|ndjson|json|csv|tsv|parquet))?(\.gz)?$", "", Path(name).name, flags=re.IGNORECASE)


def matches(pattern: Path) -> list[Path]:
    """List the files that a pattern such as data/*.jsonl matches, hidden ones aside."""
    if pattern.exists() or not glob.has_magic(str(pattern)):
        return []
    root = Path(pattern.anchor)
    found = root.glob(str(pattern.relative_to(root)))
    return sorted(file for file in found if file.is_file() and not file.name.startswith("."))


def files_within(folder: Path) -> list[Path]:
    """List the files at any depth of a folder, hidden ones aside."""
    inside = (file for file in folder.rglob("*") if file.is_file())
    return sorted(file for file in inside if not any(part.startswith(".") for part in file.relative_to(folder).parts))


def may_hold_data(files: Iterable[Path]) -> list[Path]:
    """Leave out the files that only describe a data set, or make it."""
    return [file for file in files if not _NO_DATA.fullmatch(file.name)]


def splits_by_name(folder: Path) -> dict[str, list[Path]]:
    """Group a folder's files by the splits in their names, such as train-01.jsonl, train-02.jsonl and test.csv.

    The result is empty unless one of them is `train` or `test`, and for a folder with a README.md, as on the Hub.
    """
    files = sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    splits: dict[str, list[Path]] = {}
    for file in readable(files):
        split = _SHARD.sub("", source_label(file.name))
        splits.setdefault(split.lower() if split.lower() in USUAL_SPLITS else split, []).append(file)
    return splits if {"train", "test"} & splits.keys() and not (folder / "README.md").exists() else {}


def splits_by_hub_rules(folder: Path, config: str | None) -> dict[str, list[Path]]:
    """Group a folder's files as `datasets` does: by the `configs` of its README.md, or else by their paths."""
    import datasets
    from datasets.data_files import DataFilesDict, get_data_patterns

    if hub_configs(folder):
        files = datasets.load_dataset_builder(str(folder), config).config.data_files
    else:
        files = DataFilesDict.from_patterns(get_data_patterns(str(folder)), str(folder))
    return {str(split): list(map(Path, paths)) for split, paths in files.items()}


def hub_configs(folder: Path) -> list[dict[str, object]]:
    """Return the configurations that a folder's README.md declares."""
    from huggingface_hub import metadata_load

    readme = folder / "README.md"
    return (metadata_load(readme) or {}).get("configs", []) if readme.exists() else []


def readable(files: Iterable[Path]) -> list[Path]:
    """Keep the files in a format that rloom reads, and only one of those that differ just in their endings."""
    ranked = [(FORMATS.index(ending), file) for file in files if (ending := format_of(file))]
    chosen = {file.with_name(source_label(file.name) or "_"): file for _, file in sorted(ranked, reverse=True)}
    return [file for _, file in ranked if chosen[file.with_name(source_label(file.name) or "_")] == file]
