"""How a worker gets its memory: the settings of glibc's allocator and of torch's."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_TORCH_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # it reads the first set
_PINNED_LIMIT_SINCE = (2, 13)
PINNED_ROUNDING_LIMIT = 2**24  # a power of two, so that no larger request is given a cached block


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse.

    By default it returns each large tensor to the kernel, and the next one pays for its page faults again. Huge pages
    make the faults that remain fewer. Torch reads that setting at its first allocation.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def can_limit_pinned_rounding(torch_version: str) -> bool:
    """Whether this torch has the setting that `limit_pinned_rounding` uses. An older one refuses it."""
    return tuple(map(int, re.findall(r"\d+", torch_version)[:2])) >= _PINNED_LIMIT_SINCE


def limit_pinned_rounding(torch_version: str) -> None:
    """Keep torch from rounding large pinned buffers up to powers of two. Call it before torch is imported.

    It turns off their caching. `pinned_max_round_threshold_mb` would leave that on, and torch 2.13 then hands out a
    cached block without checking that it is large enough.
    """
    variable, settings = _torch_settings()
    if can_limit_pinned_rounding(torch_version) and "pinned_max_" not in settings:
        os.environ[variable] = f"{settings},pinned_max_cached_size_mb:{PINNED_ROUNDING_LIMIT // 2**20}".lstrip(",")


@contextmanager
def without_expandable_segments() -> Iterator[None]:
    """Turn off expandable segments within the block, for memory that another process will map.

    Sharing an expandable segment takes a permission that containers lack.
    """
    import torch

    _, settings = _torch_settings()
    plain, count = re.subn(r"expandable_segments\s*:\s*True", "expandable_segments:False", settings)
    if count:  # all of the settings are given again, since torch resets some that are left out
        torch._C._accelerator_setAllocatorSettings(plain)
    try:
        yield
    finally:
        if count:
            torch._C._accelerator_setAllocatorSettings(settings)


def _torch_settings() -> tuple[str, str]:
    variable = next((name for name in _TORCH_VARIABLES if name in os.environ), _TORCH_VARIABLES[-1])
    return variable, os.environ.get(variable, "").strip(", ")
