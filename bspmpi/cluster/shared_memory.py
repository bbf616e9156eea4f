"""Memory that all ranks of a node map. It has no name once made, so it dies with them."""

import mmap
import os
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bspmpi.cluster.world import Cluster
from bspmpi.errors import Unavailable
from bspmpi.units import size

FOLDER = Path("/dev/shm")


class NoRoom(Unavailable):
    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding}. Enlarge it (in Docker, --shm-size), or use --exchange auto or ring."
        )
        self.finding = finding


def shared_bytes(cluster: Cluster, count: int) -> NDArray[np.uint8]:
    """One buffer a node. If any node lacks the room, every rank raises `NoRoom`."""
    leads, name, memory = cluster.node.rank == 0, None, None
    cluster.barrier(cluster.node)  # So that the name, which a kill would leave, lasts an instant.
    if leads:
        with suppress(OSError):
            descriptor, name = tempfile.mkstemp(prefix="bspmpi-", dir=FOLDER)
            os.close(descriptor)
    if name := cluster.broadcast(name, cluster.node):
        with Path(name).open("r+b") as file:
            cluster.barrier(cluster.node)
            if leads:
                Path(name).unlink()
                # Pages that are only promised give SIGBUS when they run out.
                with suppress(OSError):
                    os.posix_fallocate(file.fileno(), 0, count)
            cluster.barrier(cluster.node)
            if os.fstat(file.fileno()).st_size == count:
                memory = mmap.mmap(file.fileno(), count)

    finding = None
    if memory is None:
        free = size(shutil.disk_usage(FOLDER).free) if name else "nothing"
        finding = (
            f"shm needs {count:,} bytes ({size(count)}) in {FOLDER}, "
            f"and {socket.gethostname()} has {free} free there"
        )
    if findings := [found for found in cluster.all_gather(finding) if found]:
        raise NoRoom(findings[0])
    assert memory is not None
    return np.frombuffer(memory, np.uint8)
