"""The reference's log-probs that `precompute_ref_log_probs` keeps in the run's folder."""

import hashlib
import io
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from upath import UPath

from rloom import storage
from rloom.algorithms.preferences.pairs import Values
from rloom.algorithms.reference import ReferenceSetup
from rloom.records import Ranking, digest
from rloom.runs.fingerprint import content_of
from rloom.runs.logs import PROGRESS

log = logging.getLogger(__name__)


class ReferenceCache:
    """Each response's log-prob, by a hash of its tokens, so that it still holds when the data has changed.

    The file's name has a hash of all else that decides them: the model's files or commit, and its precision.
    """

    def __init__(self, folder: Path | UPath, setup: ReferenceSetup) -> None:
        files = [(content_of("model_name_or_path", name), commit) for name, commit in setup.model.tokenizer_places]
        key = digest([files, setup.weights.dtype, setup.weights.quantization]).hex()
        self._file, self._logps = folder / PROGRESS / f"ref_logps-{key}.npz", dict[int, float]()
        if (data := storage.with_retries(folder, partial(storage.read_if_there, self._file))) is None:
            return
        try:
            with np.load(io.BytesIO(data)) as arrays:  # a zip file, which has checksums
                self._logps = dict(zip(arrays["keys"].tolist(), arrays["logps"].tolist(), strict=True))
        except (BadZipFile, ValueError, KeyError, EOFError):
            log.warning("%s is damaged, so the reference's log-probs are computed again.", self._file)

    def __contains__(self, row: Ranking) -> bool:
        return all(key in self._logps for key in _keys_of(row))

    def __getitem__(self, row: Ranking) -> Values:
        return np.array([self._logps[key] for key in _keys_of(row)])

    def add(self, rows: Sequence[Ranking], logps: Values) -> None:
        """`logps` run through all responses of the rows."""
        self._logps.update(zip((key for row in rows for key in _keys_of(row)), logps.tolist(), strict=True))

    def save(self) -> None:
        file = io.BytesIO()
        np.savez(file, keys=np.fromiter(self._logps, np.uint64), logps=np.fromiter(self._logps.values(), np.float64))
        storage.with_retries(self._file, partial(storage.write_atomic, self._file, file.getvalue()))


def _keys_of(row: Ranking) -> list[int]:
    start = row.prompt_length.to_bytes(8)
    return [int.from_bytes(hashlib.blake2b(start + t.token_ids.tobytes(), digest_size=8).digest()) for t in row.texts]
