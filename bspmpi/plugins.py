"""The user's code: loading `file.py:name` or `module:name`, and telling when it has changed."""

import ast
import hashlib
import importlib
import importlib.util
import re
import site
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from bspmpi.errors import UsageError, did_you_mean
from bspmpi.files import cache_folder

_SETTING = re.compile(r"[\w-]+\s*=[^,/:]*")
# A name, maybe in a module; a later setting; a name in a file whose path may have commas; the rest.
_LIST_ITEM = re.compile(
    rf"((?:\s*[\w.]+:|\s*)\w+|(?<=,)\s*{_SETTING.pattern}|.+?\.py:\w+|[^,]*?)\s*(?:,|$)"
)

_modules: dict[Path, tuple[str, ModuleType]] = {}
_file_digests: dict[Path, str] = {}  # as each file was when it last ran


def split(reference: str) -> tuple[str, str]:
    """The file or module, and the name in it, which is empty if none is given."""
    source, _, name = reference.rpartition(":")
    return (source, name) if source and name.isidentifier() else (reference, "")


def split_list(text: str) -> list[str]:
    """The items of a list with commas, such as `avg,every=32,ring16`."""
    return [match[1].strip() for match in _LIST_ITEM.finditer(text) if match[0]] or [""]


def is_setting(item: str) -> bool:
    return bool(_SETTING.fullmatch(item))


def names_a_file(reference: str) -> bool:
    return split(reference)[0].endswith(".py")


def names_code(reference: str) -> bool:
    """As against something built in, such as a zoo model or a transport."""
    return names_a_file(reference) or bool(split(reference)[1])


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
    """A file runs again if it has changed, or if a module beside it that it imports has."""
    if source.endswith(".py"):
        path, now = _existing_file(source), digest(source)
        if path not in _modules or _modules[path][0] != now:
            _modules[path] = now, _run_file(path)
        return _modules[path][1]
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


def code_files(reference: str) -> list[Path]:
    """The files that loading it would run, found without running any."""
    source = split(reference)[0]
    if not source.endswith(".py"):
        return _module_file(source)
    path = _existing_file(source)
    return [path, *(file for files in _neighbours(path).values() for file in files)]


def digest(reference: str) -> str:
    """Of the code's bytes, wherever its files lie."""
    text = "" if names_a_file(reference) else reference
    text += "".join(map(_file_digest, code_files(reference)))
    return hashlib.sha256(text.encode()).hexdigest()


def remember(digests: Iterable[str]) -> None:
    """Notes that this user has run that code."""
    for name in digests:
        (cache_folder("trusted") / name).touch()


def has_run(digest: str) -> bool:
    return (cache_folder("trusted") / digest).exists()


class _NeighbourFinder:
    """Gives a file the modules that lie beside it, even if another project has their names."""

    def __init__(self) -> None:
        self.folders: dict[str, Path] = {}

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self.folders:
            return None
        return PathFinder.find_spec(name, [str(self.folders[name])])


_finder = _NeighbourFinder()


def _run_file(path: Path) -> ModuleType:
    neighbours = _neighbours(path)
    _forget_if_stale(neighbours)
    _finder.folders.update(dict.fromkeys(neighbours, path.parent))
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)  # type: ignore[arg-type,unused-ignore]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # For imports by a computed name.
    importlib.invalidate_caches()

    name = f"bspmpi_plugin_{zlib.crc32(bytes(path)):08x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # From the source: cached bytecode misses an edit of the same length within a second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _forget_if_stale(neighbours: dict[str, list[Path]]) -> None:
    """Drops them from `sys.modules` if any has changed, or if it has another project's."""
    stale = False
    for name, files in neighbours.items():
        imported = getattr(sys.modules.get(name), "__file__", None)
        stale |= bool(imported) and Path(str(imported)).resolve() not in map(Path.resolve, files)
        for file in files:
            now = _file_digest(file)
            if _file_digests.setdefault(file, now) != now:
                stale, _file_digests[file] = True, now
                Path(importlib.util.cache_from_source(str(file))).unlink(missing_ok=True)
    if stale:
        for name in [name for name in sys.modules if name.partition(".")[0] in neighbours]:
            del sys.modules[name]


def _neighbours(path: Path) -> dict[str, list[Path]]:
    """The modules and packages beside a file that it imports, or that they do, with their files."""
    found: dict[str, list[Path]] = {}
    unread = [path]
    while unread:
        for name in _imported_names(unread.pop()):
            module, package = path.with_name(f"{name}.py"), path.with_name(name)
            if name in found or not (module.is_file() or package.is_dir()) or _is_installed(name):
                continue
            found[name] = [module] if module.is_file() else sorted(package.rglob("*.py"))
            unread += found[name]
    return {name: files for name, files in found.items() if files}


def _imported_names(path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # Running it will say so.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _is_installed(name: str) -> bool:
    if name == "bspmpi" or name in sys.stdlib_module_names:
        return True
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib")]
    return PathFinder.find_spec(name, folders) is not None


def _module_file(module: str) -> list[Path]:
    """`importlib.util.find_spec` would run the packages above it."""
    folders, spec = None, None
    for part in module.split("."):
        spec = PathFinder.find_spec(part, folders)
        if not spec:
            return []
        folders = list(spec.submodule_search_locations or ())
    return [Path(spec.origin)] if spec and spec.origin else []


def _existing_file(source: str) -> Path:
    path = Path(source).expanduser()
    if not path.is_file():
        raise UsageError(f"there is no file {source}. Check the path.")
    return path.resolve()


def _file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
