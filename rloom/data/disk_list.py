"""A list that lives on disk, so that a data set's size does not decide the coordinator's memory."""

import os
import pickle
import tempfile
import weakref
from array import array
from typing import Generic, TypeVar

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

    def __len__(self) -> int:
        return len(self._ends) - 1

    def add(self, item: Item) -> int:
        """Append an item and return its index."""
        data = memoryview(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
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
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))
