"""Makes glibc keep freed memory: XLA frees its scratch space after every step."""

import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    if _glibc:
        _glibc.mallopt(_M_MMAP_MAX, 0)
        _glibc.mallopt(_M_TRIM_THRESHOLD, -1)
        _glibc.mallopt(_M_ARENA_MAX, 1)  # Other arenas unmap large blocks, whatever is set above.


def return_freed_memory() -> None:
    """Compiling leaves hundreds of megabytes behind, in holes too small for a step to use."""
    gc.collect()
    if _glibc:
        _glibc.malloc_trim(0)
