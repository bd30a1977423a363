"""The switches of `disabled_fast_paths`. Like torch's own backend flags, they hold for the whole process."""

from collections.abc import Iterable
from typing import Literal

FastPath = Literal[
    "varlen_attention",
    "efficient_attention",
    "paged_attention",
    "traced_decoding",
    "recurrent_kernels",
    "packing",
    "fused_head",
    "head_kernels",
    "overlap_comm",
]

_disabled: set[FastPath] = set()


def set_disabled(paths: Iterable[FastPath]) -> None:
    """Disable these fast paths, and enable all others. Call it before a model loads."""
    _disabled.clear()
    _disabled.update(paths)


def is_enabled(path: FastPath) -> bool:
    return path not in _disabled
