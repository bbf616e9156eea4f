"""Where caches live, and the one way that files are written: whole, and over nothing of value."""

import errno
import json
import os
import re
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bspmpi.errors import JobError, UsageError

PARTIAL_SUFFIX = ".partial"
_HEAD_BYTES = 1 << 20
# How the JSON of `evaluate`, `predict` and `compare` starts: by its first two keys, or empty.
_RESULTS = re.compile(
    rb'[\[{\s]*("(checkpoint|image|exchange)": "(\\.|[^"\\])*",\s*"(step|top|resolved)":|[\]}]\s*$)'
)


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


def _is_data(suffix: str, head: bytes) -> bool:
    is_hdf5 = suffix in (".h5", ".hdf5") or head.startswith(b"\x89HDF")
    return is_hdf5 and b"format_version" not in head  # A checkpoint is HDF5 too.


# For each kind of output, whether a file with this suffix and these first bytes is one.
_KINDS: dict[str, Callable[[str, bytes], bool]] = {
    "JSON results": lambda _, head: bool(_RESULTS.match(head)),
    "a chart": lambda _, head: b"Matplotlib" in head,
    "a picture of samples": lambda _, head: b"Software\0bspmpi" in head,
    "a compiled program": lambda _, head: head.startswith(b"HloModule "),
    "a report": lambda _, head: b'<link rel="icon" href="data:,">' in head,
    "safetensors": lambda suffix, head: suffix == ".safetensors" or head[8:10] == b'{"',
    "HDF5 data": _is_data,
}


def check_writable(path: Path) -> None:
    """Of a folder, or of a path that does not exist yet."""
    with write_errors(path):
        nearest = next(x for x in (path, *path.absolute().parents) if x.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"cannot write {path}, since {nearest} is no folder to write in.")


def check_output(path: Path, kind: str, inputs: Iterable[Path] = ()) -> None:
    """An output may replace an earlier one of its kind, but no input and no other file.

    Commands call this before their work, so that a refusal costs nothing.
    """
    with write_errors(path):
        if not path.exists():
            check_writable(path)
            return
        if any(given.exists() and path.samefile(given) for given in inputs):
            raise UsageError(f"{path} is one of the inputs, so it is left alone. Write elsewhere.")
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
            if not head or _KINDS[kind](path.suffix, head):
                return
        raise UsageError(
            f"{path} is there already, and is not {kind} from bspmpi, so it is left alone. "
            "Give another name."
        )


@contextmanager
def replacing(path: Path, kind: str | None = None) -> Iterator[Path]:
    """Yields a path to write, which becomes `path` once it is complete and on disk.

    `kind` is for a path that the user chose, as against one in a run's folder or the cache.
    """
    if kind:
        check_output(path, kind)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    with write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            _flush(partial)
            partial.replace(path)
            _flush(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, results: Any, indent: int | None = None) -> None:
    with replacing(path, "JSON results") as partial:
        partial.write_text(json.dumps(results, indent=indent) + "\n")


@contextmanager
def write_errors(path: Path | str) -> Iterator[None]:
    """A path that cannot be written is bad usage. A disk that fills up or fails is not."""
    try:
        yield
    except OSError as error:
        bad_path = (errno.EACCES, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EEXIST)
        kind = UsageError if error.errno in (*bad_path, errno.ENAMETOOLONG) else JobError
        raise kind(f"cannot write {path}: {error.strerror or error}.") from None


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
