"""Makes glibc keep freed memory: XLA frees its scratch space after every step."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    if _glibc:
        _glibc.mallopt(_M_MMAP_MAX, 0)
        _glibc.mallopt(_M_TRIM_THRESHOLD, -1)
        _glibc.mallopt(_M_ARENA_MAX, 1)  # Other arenas unmap large blocks, whatever is set above.


def return_freed_memory() -> None:
    """For when lasting arrays may have split the hole that a step's scratch space left.

    The next step then takes a new block, and the rest of the old one would stay resident.
    """
    if _glibc:
        _glibc.malloc_trim(0)
