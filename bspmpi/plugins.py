"""Finds the object that `path/to/file.py:name` or `package.module:name` stands for."""

import functools
import importlib
import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from bspmpi.errors import UsageError, did_you_mean


def split(reference: str) -> tuple[str, str]:
    """The file or module, and the name in it, which is empty if none is given."""
    source, _, name = reference.rpartition(":")
    return (source, name) if source and name.isidentifier() else (reference, "")


def names_a_file(reference: str) -> bool:
    return split(reference)[0].endswith(".py")


def absolute(reference: str) -> str:
    """The same reference, valid from any folder."""
    return str(Path(reference).expanduser().absolute()) if names_a_file(reference) else reference


def load(reference: str, default_name: str = "") -> Any:
    source, name = split(reference)
    name = name or default_name
    module = load_module(source)
    if not name:
        raise UsageError(f"say what to take from {source}, as in {source}:name.")
    if not hasattr(module, name):
        raise UsageError(f"{source} defines no `{name}`.{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def load_module(source: str) -> ModuleType:
    if source.endswith(".py"):
        path = Path(source).expanduser()
        if not path.is_file():
            raise UsageError(f"there is no file {source}. Check the path.")
        return _run_file(path.resolve())
    if not all(part.isidentifier() for part in source.split(".")):
        raise UsageError(f"{source!r} is neither a .py file nor the name of a module.")
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports failed.
        raise UsageError(
            f"there is no module {source}. Install it, or give the path of its .py file."
        ) from None


@functools.cache
def _run_file(path: Path) -> ModuleType:
    name = f"bspmpi_plugin_{zlib.crc32(bytes(path)):08x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # It may import the files beside it.
    spec.loader.exec_module(module)
    return module
