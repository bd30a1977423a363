"""A list that lives on disk, so that a data set's size does not decide the coordinator's memory."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from rloom.errors import UserError

Item = TypeVar("Item")


class DiskList(Generic[Item]):
    """An append-only list whose items are pickled to a temporary file.

    The file has no name: nothing else can open it, and it goes when the process ends, however that ends.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])
        self._in_memory: dict[int, Item] = {}  # a row that is given from Python may hold a lambda

    def __len__(self) -> int:
        return len(self._ends) - 1

    def add(self, item: Item) -> int:
        """Append an item and return its index."""
        try:
            data = memoryview(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
        except (pickle.PicklingError, AttributeError):
            self._in_memory[len(self)], data = item, memoryview(b"")
        end = self._ends[-1] + len(data)
        try:
            while data:
                data = data[os.write(self._file.fileno(), data) :]
        except OSError as error:
            place = tempfile.gettempdir()
            raise UserError(
                f"Cannot keep the data in {place}: {error.strerror}. Set TMPDIR to a larger disk."
            ) from None
        self._ends.append(end)
        return len(self) - 1

    def __getitem__(self, index: int) -> Item:
        start, end = self._ends[index], self._ends[index + 1]
        return (
            pickle.loads(os.pread(self._file.fileno(), end - start, start)) if end > start else self._in_memory[index]
        )


class DiskView(Sequence[Item]):
    """A sequence of some of a `DiskList`'s items, or of all. It reads each when it is asked for."""

    def __init__(self, items: DiskList[Item], indices: NDArray[np.int64] | None = None) -> None:
        self._items, self._indices = items, np.arange(len(items)) if indices is None else indices

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Item]:
        return map(self._items.__getitem__, self._indices)

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice | NDArray[np.bool_]) -> "DiskView[Item]": ...

    def __getitem__(self, index: int | slice | NDArray[np.bool_]) -> "Item | DiskView[Item]":
        chosen = self._indices[index]
        return DiskView(self._items, chosen) if isinstance(chosen, np.ndarray) else self._items[chosen]
