"""Loader processes import the user's script again, and must not become ranks by doing so."""

import importlib.util
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from bspmpi.errors import UsageError

_PACKAGE = Path(__file__).parent.parent
_in_loader = False
_import_depths: list[int] = []  # at the start of each run that is under way


class Refusal(BaseException):
    """No `Exception`, so that a script's own `except` cannot swallow it and run on."""


def script_arguments() -> list[str]:
    """The `sys.argv` for a loader. The options of bspmpi's commands are not the user's code's."""
    program = Path(sys.argv[0] if sys.argv else "")
    if program.name == "bspmpi" or program.parent == _PACKAGE:
        return sys.argv[:1]
    return sys.argv


def become_loader() -> None:
    global _in_loader
    _in_loader = True
    sys.meta_path.insert(0, _MpiWithoutInit())


def refuse_in_loader() -> None:
    if _in_loader:
        raise Refusal(_main_guard_advice("starts bspmpi"))


@contextmanager
def refusing_recursion() -> Iterator[None]:
    """Wraps a run. A file that it imports, such as its model's, must not start another."""
    depth = len(_top_level_statements())
    if _import_depths and depth > _import_depths[-1]:
        raise UsageError(_main_guard_advice("starts bspmpi"))
    _import_depths.append(depth)
    try:
        yield
    finally:
        _import_depths.pop()


def _top_level_statements() -> list[traceback.FrameSummary]:
    """One for the main script, and one for each file that is being imported."""
    return [frame for frame in traceback.extract_stack() if frame.name == "<module>"]


def _main_guard_advice(action: str) -> str:
    statement = _top_level_statements()[-1]
    if statement.filename == "<string>":  # the loader's own, so no import is under way
        return f"a data function or transform {action}, but a loader is no rank. Remove that call."
    return (
        f"{statement.filename} {action} at line {statement.lineno} whenever it is imported, and "
        "bspmpi imports it again for its model, data or transform. Put that code under "
        '`if __name__ == "__main__":`.'
    )


class _LoneCommunicator:
    """Every loader must build the same data set, so each is told that it is rank 0 of 1."""

    rank, size = 0, 1

    def Get_rank(self) -> int:
        return self.rank

    def Get_size(self) -> int:
        return self.size

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise Refusal(_main_guard_advice(f"calls MPI's {name}"))


class _MpiWithoutInit:
    """An import hook. MPI_Init would leave shared memory behind when the loader is killed.

    Without it MPI aborts at nearly any call, so the usual ones are replaced.
    """

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "mpi4py.MPI":
            return None
        sys.meta_path.remove(self)
        sys.modules["mpi4py"].rc(initialize=False, finalize=False)
        spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_replace(module: ModuleType) -> None:
                execute(module)
                vars(module).update(
                    COMM_WORLD=_LoneCommunicator(),
                    COMM_SELF=_LoneCommunicator(),
                    Init=lambda: None,
                    Init_thread=lambda required=module.THREAD_MULTIPLE: required,
                    Finalize=lambda: None,
                    Get_processor_name=socket.gethostname,
                    Wtime=time.perf_counter,
                )

            spec.loader.exec_module = execute_and_replace  # type: ignore[method-assign]
        return spec
