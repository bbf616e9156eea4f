"""The folder of compiled code that outlives a job."""

import functools
import hashlib
import platform
from contextlib import suppress
from pathlib import Path

import jax
from jax._src.compilation_cache import decompress_executable

from bspmpi.files import cache_folder

_CACHE_BYTES = 2 << 30


@functools.cache
def keep_compiled_code(leads: bool) -> None:
    """Only a node's leader writes."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        folder = cache_folder(f"xla-{_cpu_type()}")
        if leads:
            drop_torn_entries(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    # Programs that compile in an instant are not worth a file.
    shortest = 0.1 if leads else float("inf")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", shortest)


def drop_torn_entries(folder: Path) -> None:
    """JAX writes entries in place, and never replaces one that a kill or a full disk cut short."""
    stamp = folder / "checked"
    with suppress(OSError):  # Another job may be evicting entries.
        since = stamp.stat().st_mtime if stamp.exists() else 0
        for entry in folder.glob("*-cache"):
            used = entry.with_name(entry.name.removesuffix("-cache") + "-atime")
            if not used.exists() or (entry.stat().st_ctime >= since and not _is_whole(entry)):
                entry.unlink()
                used.unlink(missing_ok=True)
        stamp.touch()


def _is_whole(entry: Path) -> bool:
    try:
        return bool(decompress_executable(entry.read_bytes()))
    except Exception:  # zlib's error or zstd's, by what is installed
        return False


def _cpu_type() -> str:
    """Code for another CPU would load without complaint, and hosts may share a home folder."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = {line for line in lines if line.startswith(("flags", "Features", "model name"))}
    digest = hashlib.sha256("".join(sorted(features)).encode()).hexdigest()
    return f"{platform.machine()}-{digest[:12]}"
