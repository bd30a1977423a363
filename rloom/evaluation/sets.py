"""The sets that `rloom evaluate` reports apart: one for each source in `dataset_name`."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rloom.config.inference import InferenceConfig
from rloom.data.folders import source_label
from rloom.data.rows import RowCounts
from rloom.data.sources import Part
from rloom.data.splits import find_split
from rloom.evaluation.items import Item
from rloom.runs.terminal import quietly

log = logging.getLogger(__name__)


class Sets:
    """The set of each row. Rows are numbered through all sources, so a set is known by its first row."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._first_rows: dict[int, int] = {}  # by the place in `names`

    def watching(
        self, parts: Sequence[Part], config: InferenceConfig, default_splits: Sequence[str], row_counts: RowCounts
    ) -> list[Part]:
        """Return the config's `parts`, made to note where each set starts as they are read into `row_counts`."""
        sources = config.dataset_name
        if not isinstance(sources, list):
            return list(parts)
        labels = list(map(source_label, sources))
        self.names = labels if len(set(labels)) == len(labels) else sources
        with quietly("rloom.data", logging.ERROR):  # all has been said when the parts were found
            alone = (config.model_copy(update={"dataset_name": source}) for source in sources)
            places = [place for place, own in enumerate(alone) for _ in find_split(own, default_splits)]

        def watched(part: Part, place: int) -> Part:
            def rows(wanted: Any) -> Iterator[Any]:
                self._first_rows.setdefault(place, row_counts.read)
                return part.rows(wanted)

            return replace(part, rows=rows)

        return [watched(part, place) for part, place in zip(parts, places, strict=True)]

    def of_row(self, row: int) -> str:
        return next(self.names[place] for place, first in reversed(self._first_rows.items()) if first <= row)

    def of_items(self, items: Iterable[Item]) -> list[str]:
        """Name each item's set, if there are several. Warn of one that has no item."""
        names = [self.of_row(item.example.number) for item in items] if len(self.names) > 1 else []
        for name in self.names if names else ():
            if name not in names:
                log.warning("No row of `%s` is evaluated: all are skipped, or come after the first `max_rows`.", name)
        return names
