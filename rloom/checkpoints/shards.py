"""Each rank's shard of the trained state: its safetensors files, their index, and writing them in the background.

The safetensors library builds a whole file in memory unless it is local, and reads no ranges from an object store.
So the format's few bytes of framing are written and read here, and the values go out without a copy.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, replace
from threading import Thread

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from rloom import storage
from rloom.checkpoints.folder import SHARD_FILE, Checkpoint, CorruptCheckpoint
from rloom.errors import UserError
from rloom.storage import FileEntry

WEIGHT = "weight"
FLOAT = np.dtype("<f4")
_LENGTH_BYTES = 8

Shapes = dict[str, tuple[int, ...]]

FILE_BYTES = 2**30

# The first release stored these too, though text gives them no gradient. They are frozen now, and so are not read.
_IN_A_TOWER = re.compile(r"\.(vision_tower|audio_tower|visual|multi_modal_projector)\.")


@dataclass(frozen=True)
class Counts:
    """The optimizer's step counts, which every shard file records."""

    updates: int  # the schedule's position
    adam_step: int  # less the skipped updates, and 0 if there are no moments


@dataclass(frozen=True)
class Piece:
    """A range of elements of a flattened parameter, or of one of its moments, from `start` on."""

    kind: str
    name: str
    start: int
    values: NDArray[np.float32]


@dataclass(frozen=True)
class Shard:
    """One rank's share of the trained state, in host memory."""

    counts: Counts
    shapes: Shapes  # of the whole parameters
    pieces: list[Piece]


@dataclass(frozen=True)
class Stored:
    """The location of a stored piece: its elements `start` to `stop` are in `file` from byte `position` on."""

    kind: str
    name: str
    start: int
    stop: int
    file: UPath
    position: int

    def part(self, start: int, stop: int) -> "Stored":
        return replace(self, start=start, stop=stop, position=self.position + (start - self.start) * FLOAT.itemsize)

    def read(self) -> NDArray[np.float32]:
        size = (self.stop - self.start) * FLOAT.itemsize
        with storage.explaining_errors("read", self.file):
            content = storage.read(self.file, self.position, self.position + size)
        if len(content) != size:
            raise CorruptCheckpoint(f"{self.file} is cut short.")
        return np.frombuffer(content, FLOAT).astype(np.float32)


@dataclass(frozen=True)
class Header:
    """The parsed header of one shard file."""

    counts: Counts
    shapes: Shapes
    pieces: list[Stored]


def split(shard: Shard, most_bytes: int) -> Iterator[Shard]:
    """Split a shard into one for each file, with at most `most_bytes` of values.

    Even a rank with no values writes its counts.
    """
    capacity = room = most_bytes // FLOAT.itemsize
    pieces: list[Piece] = []
    for piece in shard.pieces:
        start, values = piece.start, piece.values
        while len(values):
            if not room:
                yield replace(shard, pieces=pieces)
                pieces, room = [], capacity
            taken = min(room, len(values))
            pieces.append(Piece(piece.kind, piece.name, start, values[:taken]))
            start, values, room = start + taken, values[taken:], room - taken
    yield replace(shard, pieces=pieces)


def encode(shard: Shard) -> Iterator[bytes | memoryview]:
    """Yield the bytes of a shard's safetensors file."""
    shapes = {piece.name: shard.shapes[piece.name] for piece in shard.pieces}
    metadata = {key: str(count) for key, count in asdict(shard.counts).items()} | {"shapes": json.dumps(shapes)}
    header: dict[str, object] = {"__metadata__": metadata}
    position = 0
    for piece in shard.pieces:
        offsets = [position, position := position + len(piece.values) * FLOAT.itemsize]
        key = f"{piece.kind}/{piece.name}/{piece.start}"
        header[key] = {"dtype": "F32", "shape": [len(piece.values)], "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # aligns the values
    yield len(text).to_bytes(_LENGTH_BYTES, "little") + text
    for piece in shard.pieces:
        yield np.ascontiguousarray(piece.values, FLOAT).data.cast("B")


def read_header(file: UPath, size: int) -> Header:
    try:
        with storage.explaining_errors("read", file):
            end = _LENGTH_BYTES + int.from_bytes(storage.read(file, 0, _LENGTH_BYTES), "little")
            if not _LENGTH_BYTES < end <= size:
                raise ValueError(end)
            header = json.loads(storage.read(file, _LENGTH_BYTES, end))
        metadata, pieces = header.pop("__metadata__"), []
        for key, tensor in header.items():
            kind, _, rest = key.partition("/")
            name, _, start = rest.rpartition("/")
            stop = int(start) + tensor["shape"][0]
            pieces.append(Stored(kind, name, int(start), stop, file, end + tensor["data_offsets"][0]))
        shapes = {name: tuple(shape) for name, shape in json.loads(metadata["shapes"]).items()}
        return Header(Counts(int(metadata["updates"]), int(metadata["adam_step"])), shapes, pieces)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise CorruptCheckpoint(f"{file} has no valid header.") from None


class Index:
    """An index of where each range of each parameter lies in a checkpoint's files."""

    def __init__(self, checkpoint: Checkpoint, readers: Executor) -> None:
        self._folder = checkpoint.folder
        self._folder.fs.invalidate_cache()
        files = [entry for entry in checkpoint.files if SHARD_FILE.fullmatch(entry.name)]
        headers = list(readers.map(lambda entry: read_header(self._folder / entry.name, entry.size), files))
        if len({header.counts for header in headers}) != 1:
            raise CorruptCheckpoint(f"{self._folder} does not hold the shards of one update.")
        self.counts = headers[0].counts
        self._shapes = {name: shape for header in headers for name, shape in header.shapes.items()}
        self._pieces: dict[tuple[str, str], list[Stored]] = defaultdict(list)
        for piece in sorted((piece for header in headers for piece in header.pieces), key=lambda piece: piece.start):
            self._pieces[piece.kind, piece.name].append(piece)

    def check(self, shapes: Shapes, kinds: tuple[str, ...]) -> None:
        """Raise unless the checkpoint holds just these parameters, and each of their elements once."""
        shapes = {name: shape for name, shape in shapes.items() if math.prod(shape)}
        for name in shapes | {name: shape for name, shape in self._shapes.items() if not _IN_A_TOWER.search(name)}:
            if difference := _difference(shapes.get(name), self._shapes.get(name)):
                raise UserError(
                    f"The checkpoint {self._folder} does not fit the model: `{name}` {difference}. "
                    "Use the model and the LoRA settings that wrote it, or another `output_dir`."
                )
        for name, shape in shapes.items():
            for kind in kinds:
                pieces = self._pieces[kind, name]
                if [0, *(piece.stop for piece in pieces)] != [*(piece.start for piece in pieces), math.prod(shape)]:
                    raise CorruptCheckpoint(f"{self._folder} does not hold each element of `{kind}/{name}` once.")

    def read(self, name: str, shape: tuple[int, ...], readers: Executor) -> NDArray[np.float32]:
        """Read one whole parameter."""
        parts = readers.map(Stored.read, self.locate(WEIGHT, name, 0, math.prod(shape)))
        return np.concatenate([np.empty(0, np.float32), *parts]).reshape(shape)

    def locate(self, kind: str, name: str, start: int, stop: int) -> Iterator[Stored]:
        """Yield the locations of these elements and no others, in parts of bounded size."""
        max_elements = storage.CHUNK_BYTES // FLOAT.itemsize
        for piece in self._pieces[kind, name]:
            end = min(stop, piece.stop)
            for first in range(max(start, piece.start), end, max_elements):
                yield piece.part(first, min(first + max_elements, end))


def write_shard(shard: Shard, folder: UPath, rank: int, file_bytes: int = FILE_BYTES) -> list[FileEntry]:
    """Write a rank's shard, and return its files once they are safely stored."""
    entries = []
    for number, part in enumerate(split(shard, file_bytes)):
        path = folder / f"shard-{rank:05}-{number:05}.safetensors"
        with storage.explaining_errors("write", path):
            entries.append(storage.write(path, encode(part)))
    return entries


def start_writing(
    shard: Shard, folder: UPath, rank: int, on_done: Callable[[list[FileEntry] | Exception], None]
) -> Thread:
    """Write a shard in a background thread, while training continues.

    The thread ends once it has called `on_done` with the files, or with what went wrong.
    """

    def write() -> None:
        try:
            entries = write_shard(shard, folder, rank)
        except Exception as error:
            on_done(error)
        else:
            on_done(entries)

    # A daemon, so that a stalled disk cannot keep the process from ending.
    thread = Thread(target=write, name="shard-writer", daemon=True)
    thread.start()
    return thread


def _difference(wanted: tuple[int, ...] | None, saved: tuple[int, ...] | None) -> str | None:
    if saved is None:
        return "is missing from the checkpoint"
    if wanted is None:
        return "is in the checkpoint, but is not a trained parameter of the model"
    return None if wanted == saved else f"has shape {list(saved)} in the checkpoint and {list(wanted)} in the model"
