"""The allocator's settings, and memory that all the ranks of a node share."""

import ctypes
import gc
import mmap
import os
import platform
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bspmpi.errors import Unavailable
from bspmpi.text import size

if TYPE_CHECKING:
    from bspmpi.cluster.ranks import Cluster

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_MFD_CLOEXEC = 1
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

SHARED_FOLDER = Path("/dev/shm")


def nameless_file() -> int:
    """The descriptor of a file in memory, which a small /dev/shm does not limit."""
    # Conda's builds of Python lack os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"bspmpi", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory: XLA frees its scratch space after every step."""
    if _glibc:
        _glibc.mallopt(_M_MMAP_MAX, 0)
        _glibc.mallopt(_M_TRIM_THRESHOLD, -1)
        _glibc.mallopt(_M_ARENA_MAX, 1)  # Other arenas unmap large blocks, whatever is set above.


@contextmanager
def collecting_rarely() -> Iterator[Callable[[], None]]:
    """Importing and tracing make many lasting objects, which Python would search again and again.

    It yields a function that ends this early, and collects what has piled up.
    """
    usual = gc.get_threshold()

    def collect_as_usual() -> None:
        gc.set_threshold(*usual)
        gc.collect()

    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield collect_as_usual
    finally:
        gc.set_threshold(*usual)


def return_freed_memory() -> None:
    """For when lasting arrays may have split the hole that a step's scratch space left.

    The next step then takes a new block, and the rest of the old one would stay resident.
    """
    if _glibc:
        _glibc.malloc_trim(0)


class NoRoom(Unavailable):
    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding}. Enlarge it (in Docker, --shm-size), or use --exchange auto or ring."
        )
        self.finding = finding


def shared_bytes(cluster: "Cluster", count: int) -> NDArray[np.uint8]:
    """One buffer a node, with no name, so that it dies with the ranks.

    If any node lacks the room, every rank raises `NoRoom`.
    """
    leads, name, memory = cluster.node.rank == 0, None, None
    cluster.barrier(cluster.node)  # So that the name, which a kill would leave, lasts an instant.
    with ExitStack() as files:
        with ExitStack() as named:
            if leads:
                with suppress(OSError):
                    descriptor, name = tempfile.mkstemp(prefix="bspmpi-", dir=SHARED_FOLDER)
                    named.callback(os.unlink, name)
                    os.close(descriptor)
            name = cluster.broadcast(name, cluster.node)
            file = files.enter_context(Path(name).open("r+b")) if name else None
            cluster.barrier(cluster.node)
        if file and leads:
            # Pages that are only promised give SIGBUS when they run out.
            with suppress(OSError):
                os.posix_fallocate(file.fileno(), 0, count)
        cluster.barrier(cluster.node)
        if file and os.fstat(file.fileno()).st_size == count:
            memory = mmap.mmap(file.fileno(), count)

    finding = None
    if memory is None:
        free = size(shutil.disk_usage(SHARED_FOLDER).free) if name else "nothing"
        finding = (
            f"shm needs {count:,} bytes ({size(count)}) in {SHARED_FOLDER}, "
            f"and {socket.gethostname()} has {free} free there"
        )
    findings = [found for found in cluster.all_gather(finding) if found]
    if findings:
        raise NoRoom(findings[0])
    assert memory is not None
    return np.frombuffer(memory, np.uint8)
