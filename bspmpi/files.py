"""Where caches live, and how files are replaced without ever being half written."""

import os
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bspmpi.errors import UsageError

PARTIAL_SUFFIX = ".partial"


def cache_folder(name: str) -> Path:
    """A folder that only this user can write: whoever can write compiled code can run it."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bspmpi"
    # Compute nodes often mount home read-only.
    spare = Path(tempfile.gettempdir()) / f"bspmpi-{os.getuid()}"
    for root in (home, spare):
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if root.lstat().st_uid != os.getuid():
                continue
            root.chmod(stat.S_IRWXU)
            (root / name).mkdir(exist_ok=True)
        except OSError:
            continue
        if os.access(root / name, os.W_OK):
            return root / name
    raise UsageError(f"cannot keep a cache in {home} or {spare}. Set XDG_CACHE_HOME.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which becomes `path` once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
        _flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
