"""Tuning of glibc's allocator, which saves up to half the time of a training step on a CPU.

By default glibc returns every large tensor's memory to the system, so the next step page-faults on all of it again.
The allocator's settings apply to the whole process.
"""

import ctypes
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD = -1  # Parameters of `mallopt`, from malloc.h.
_M_MMAP_THRESHOLD = -3
_OLD_GLIBC_MAX_MMAP_THRESHOLD = 2**25


def _set_thresholds(trim_bytes: int, mmap_bytes: int) -> None:
    """Retain up to `trim_bytes` of free heap, and serve blocks of up to `mmap_bytes` from it.

    It does nothing on another C library, or if the user has tuned the allocator through the environment.
    """
    is_user_tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or is_user_tuned:
        return
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_M_MMAP_THRESHOLD, mmap_bytes) or mallopt(_M_MMAP_THRESHOLD, _OLD_GLIBC_MAX_MMAP_THRESHOLD):
        mallopt(_M_TRIM_THRESHOLD, trim_bytes)


@cache
def retain_freed_memory() -> None:
    """Keep up to 512 MiB of freed memory for the next batch. Only the first call has an effect."""
    _set_thresholds(trim_bytes=2**29, mmap_bytes=2**27)


def release_freed_memory() -> None:
    """Return freed memory to the system promptly, because heap fragmentation could exceed `train.memory`."""
    retain_freed_memory()  # It is cached, so no later call can undo the next line.
    _set_thresholds(trim_bytes=2**24, mmap_bytes=2**20)
