"""Writing a shard while training goes on."""

from concurrent.futures import Future
from threading import Thread

from upath import UPath

from rloom.checkpoints import storage
from rloom.checkpoints.shards import Shard, encode, split
from rloom.checkpoints.storage import FileEntry

FILE_BYTES = 2**30


class ShardWriter:
    """One shard at a time: `start`, and later `finish`."""

    def __init__(self, file_bytes: int = FILE_BYTES) -> None:
        self._file_bytes = file_bytes
        self._files: Future[list[FileEntry]] | None = None

    def start(self, shard: Shard, folder: UPath, rank: int) -> None:
        if not self.done():
            raise RuntimeError("The last shard is still being written.")
        self._files = Future()
        # A daemon, so that a stalled disk cannot keep the process from ending.
        Thread(target=self._write, args=(shard, folder, rank, self._files), name="shard-writer", daemon=True).start()

    def done(self) -> bool:
        """Whether nothing is being written, so that `finish` would not wait."""
        return self._files is None or self._files.done()

    def finish(self) -> list[FileEntry]:
        """Wait until the files are safely stored, or raise what went wrong."""
        if self._files is None:
            raise RuntimeError("No shard has been started.")
        files, self._files = self._files, None
        return files.result()

    def _write(self, shard: Shard, folder: UPath, rank: int, files: Future[list[FileEntry]]) -> None:
        entries = []
        try:
            for number, part in enumerate(split(shard, self._file_bytes)):
                path = folder / f"shard-{rank:05}-{number:05}.safetensors"
                with storage.explained("write", path):
                    entries.append(storage.write(path, encode(part)))
        except Exception as error:
            files.set_exception(error)
        else:
            files.set_result(entries)
