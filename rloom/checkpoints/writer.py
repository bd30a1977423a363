"""Writing a shard while training goes on."""

from collections.abc import Callable
from threading import Thread

from upath import UPath

from rloom.checkpoints import storage
from rloom.checkpoints.shards import Shard, encode, split
from rloom.checkpoints.storage import FileEntry

FILE_BYTES = 2**30


def write_shard(shard: Shard, folder: UPath, rank: int, file_bytes: int = FILE_BYTES) -> list[FileEntry]:
    """Returns once the files are safely stored."""
    entries = []
    for number, part in enumerate(split(shard, file_bytes)):
        path = folder / f"shard-{rank:05}-{number:05}.safetensors"
        with storage.explained("write", path):
            entries.append(storage.write(path, encode(part)))
    return entries


def start_writing(
    shard: Shard, folder: UPath, rank: int, tell: Callable[[list[FileEntry] | Exception], None]
) -> Thread:
    """The thread ends once it has told of the files, or of what went wrong."""

    def write() -> None:
        try:
            entries = write_shard(shard, folder, rank)
        except Exception as error:
            tell(error)
        else:
            tell(entries)

    # A daemon, so that a stalled disk cannot keep the process from ending.
    thread = Thread(target=write, name="shard-writer", daemon=True)
    thread.start()
    return thread
