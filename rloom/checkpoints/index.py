"""Where each range of each parameter lies in a checkpoint's files."""

import math
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Executor

from rloom.checkpoints import storage
from rloom.checkpoints.manifest import SHARD_FILE, Checkpoint, Damaged
from rloom.checkpoints.shards import FLOAT, Shapes, Stored, read_header
from rloom.errors import UserError


class Index:
    def __init__(self, checkpoint: Checkpoint, readers: Executor) -> None:
        self._folder = checkpoint.folder
        self._folder.fs.invalidate_cache()
        files = [entry for entry in checkpoint.files if SHARD_FILE.fullmatch(entry.name)]
        headers = list(readers.map(lambda entry: read_header(self._folder / entry.name, entry.size), files))
        if len({header.counts for header in headers}) != 1:
            raise Damaged(f"{self._folder} does not hold the shards of one update.")
        self.counts = headers[0].counts
        self._shapes = {name: shape for header in headers for name, shape in header.shapes.items()}
        self._pieces: dict[tuple[str, str], list[Stored]] = defaultdict(list)
        for piece in sorted((piece for header in headers for piece in header.pieces), key=lambda piece: piece.start):
            self._pieces[piece.kind, piece.name].append(piece)

    def check(self, shapes: Shapes, kinds: tuple[str, ...]) -> None:
        """That it holds just these parameters, and each of their elements once."""
        shapes = {name: shape for name, shape in shapes.items() if math.prod(shape)}
        for name in shapes | self._shapes:
            if difference := _difference(shapes.get(name), self._shapes.get(name)):
                raise UserError(
                    f"The checkpoint {self._folder} does not fit the model: `{name}` {difference}. "
                    "Use the model and the LoRA settings that wrote it, or another `output_dir`."
                )
        for name, shape in shapes.items():
            for kind in kinds:
                pieces = self._pieces[kind, name]
                if [0, *(piece.stop for piece in pieces)] != [*(piece.start for piece in pieces), math.prod(shape)]:
                    raise Damaged(f"{self._folder} does not hold each element of `{kind}/{name}` once.")

    def locate(self, kind: str, name: str, start: int, stop: int) -> Iterator[Stored]:
        """These elements and no others, in parts of bounded size."""
        most = storage.CHUNK_BYTES // FLOAT.itemsize
        for piece in self._pieces[kind, name]:
            end = min(stop, piece.stop)
            for first in range(max(start, piece.start), end, most):
                yield piece.part(first, min(first + most, end))


def _difference(wanted: tuple[int, ...] | None, saved: tuple[int, ...] | None) -> str | None:
    if saved is None:
        return "is missing from the checkpoint"
    if wanted is None:
        return "is in the checkpoint, but is not a trained parameter of the model"
    return None if wanted == saved else f"has shape {list(saved)} in the checkpoint and {list(wanted)} in the model"
