"""Opening users' text files, whatever editor saved them."""

import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from rloom.errors import UserError


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open a UTF-8 or UTF-16 file, with or without a BOM, plain or gzipped. Line ends are left as they are."""
    try:
        with path.open("rb") as raw:
            opener = gzip.open if raw.read(2) == b"\x1f\x8b" else open
        with opener(path, "rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with opener(path, "rt", encoding=encoding, newline="") as file:
            yield file
    except FileNotFoundError:
        raise UserError(f"There is no file {path.absolute()}. Check the path.") from None
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
