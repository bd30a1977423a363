"""One rank's share of the trained state, and its safetensors files.

The safetensors library builds a whole file in memory unless it is local, and reads no ranges from an object store.
So the format's few bytes of framing are written and read here, and the values go out without a copy.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from rloom.checkpoints import storage
from rloom.checkpoints.manifest import Damaged

WEIGHT = "weight"
FLOAT = np.dtype("<f4")
_LENGTH_BYTES = 8

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Counts:
    updates: int  # the schedule's position
    adam_step: int  # less the skipped updates, and 0 if there are no moments


@dataclass(frozen=True)
class Piece:
    """Elements of a flattened parameter, or of one of its moments, from `start` on."""

    kind: str
    name: str
    start: int
    values: NDArray[np.float32]


@dataclass(frozen=True)
class Shard:
    counts: Counts
    shapes: Shapes  # of the whole parameters
    pieces: list[Piece]


@dataclass(frozen=True)
class Stored:
    """Where a piece lies: its elements `start` to `stop` are in `file` from byte `position` on."""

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
        with storage.explained("read", self.file):
            content = storage.read(self.file, self.position, self.position + size)
        if len(content) != size:
            raise Damaged(f"{self.file} is cut short.")
        return np.frombuffer(content, FLOAT).astype(np.float32)


@dataclass(frozen=True)
class Header:
    counts: Counts
    shapes: Shapes
    pieces: list[Stored]


def split(shard: Shard, most_bytes: int) -> Iterator[Shard]:
    """One shard for each file, with at most so many bytes of values. Even a rank with no values writes its counts."""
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
        with storage.explained("read", file):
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
        raise Damaged(f"{file} has no valid header.") from None
