"""Having glibc give freed memory back. By itself it keeps up to 64 MiB for each thread that has seen a large body."""

import ctypes
import platform

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def limit_spare_memory() -> None:
    """Fix the two thresholds that glibc would raise. They stay above a batch of images, which is allocated often."""
    if _LIBC:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 8 * 2**20)


def trim() -> None:
    """Return the free pages that lie between used ones."""
    if _LIBC:
        _LIBC.malloc_trim(ctypes.c_size_t(0))
