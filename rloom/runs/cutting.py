"""Shortening a file of rows without losing any."""

import itertools
import os
import shutil
from collections.abc import Container
from pathlib import Path
from typing import IO


def set_aside(file: IO[bytes], start: int, folder: Path, taken: Container[str] = ()) -> Path:
    """Move what follows `start` to a new file in `folder`. It is usually ours, but may be something of the user's."""
    names = (f"{Path(file.name).name}.cut-{number}" for number in itertools.count(1))
    place = next(folder / name for name in names if name not in taken and not (folder / name).exists())
    folder.mkdir(exist_ok=True)
    with place.open("wb") as kept:
        file.seek(start)
        shutil.copyfileobj(file, kept)
        kept.flush()
        os.fsync(kept.fileno())
    file.truncate(start)
    return place
