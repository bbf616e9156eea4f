"""The run folder. Only rank 0 touches it."""

import fcntl
import itertools
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import tomli_w

from bspmpi.errors import JobError, UsageError
from bspmpi.files import PARTIAL_SUFFIX, replacing
from bspmpi.settings import read_config
from bspmpi.storage import checkpoint, records


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._config = path / records.CONFIG
        self._metrics = path / records.METRICS
        self._checkpoints = path / "checkpoints"
        self._log: IO[str] | None = None
        self._times: IO[str] | None = None
        self._events: records.EventFile | None = None

    @staticmethod
    def new_path(model_name: str) -> Path:
        """Makes the folder, so that jobs that start in the same second get one each."""
        stem = f"{model_name}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in itertools.count(1):
            path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                path.mkdir(parents=True)
            except FileExistsError:
                continue
            except OSError as error:
                raise UsageError(f"cannot make {path}: {error.strerror}. Pass --out.") from None
            return path
        raise AssertionError

    def checkpoint_path(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:08}.h5"

    def grid_path(self, step: int) -> Path:
        return self.path / "samples" / f"step-{step:08}.png"

    def config(self) -> dict[str, Any]:
        return read_config(self._config) if self._config.exists() else {}

    def refuse_if_used(self) -> None:
        if self._config.exists() or self._metrics.exists() or self._saved_steps():
            raise UsageError(
                f"{self.path} already holds a run. Pass --resume to go on, or another --out."
            )

    def to_resume_from(self, say: Callable[[str], None]) -> checkpoint.Header | None:
        if self._metrics.exists():  # A running job would prune what is about to be read.
            with suppress(OSError), self._metrics.open("a") as log:
                self._lock(log)
        header = self.newest_whole(say)
        best = header and header.progress.get("best")
        if header and best and not self.checkpoint_path(best["step"]).exists():
            header.progress["best"] = None
        return header

    def newest_whole(self, say: Callable[[str], None]) -> checkpoint.Header | None:
        faults = []
        for step in reversed(self._saved_steps()):
            path = self.checkpoint_path(step)
            try:
                header = checkpoint.verify(path)
            except checkpoint.Damaged as damage:
                faults.append(f"{path} is damaged ({damage})")
                continue
            for fault in faults:
                say(f"note: {fault}. Using {path.name}.")
            return header
        if faults:
            raise UsageError(f"no whole checkpoint: {faults[0]}. To start again, pass a new --out.")
        return None

    def open(self, config: dict[str, Any], step: int, owes_validation: bool) -> None:
        """Takes the folder for this job, and drops what was logged after `step`."""
        try:
            self._checkpoints.mkdir(parents=True, exist_ok=True)
            self._log = self._metrics.open("a+", encoding="utf-8", errors="replace")
            try:
                self._lock(self._log)
            except OSError:
                print(f"note: {self.path} cannot be locked, so keep other jobs out.", flush=True)
            self._set_aside_after(step)
            with replacing(self._config) as partial:
                partial.write_text(tomli_w.dumps(config), encoding="utf-8")
            for leftover in self._checkpoints.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
            self._times = (self.path / records.TIMES).open("a", encoding="utf-8")
            _cut_back(self._log, step, owes_validation)
            _cut_back(self._times, step, owes_validation=False)
            self._events = records.EventFile(self.path) if config["tensorboard"] else None
        except OSError as error:
            raise UsageError(f"cannot write in {self.path}: {error.strerror}.") from None

    def log(self, line: records.Line) -> None:
        """Does nothing on the ranks that did not open the folder."""
        _append(self._log, line)
        if self._events:
            with _appending_to(self.path / records.EVENTS):
                self._events.add(line)

    def log_times(self, line: records.Line) -> None:
        _append(self._times, line)

    def flush(self) -> None:
        """Called before a checkpoint, so that no crash leaves it ahead of the metrics."""
        assert self._log
        os.fsync(self._log)

    def prune(self, newest: int, keep: int, *bests: dict[str, Any] | None) -> None:
        """`bests` are the monitor's last record and its present one."""
        steps = [step for step in self._saved_steps() if step <= newest]
        extras = {best["step"] for best in bests if best and best["extra"]}
        recent = [step for step in steps if step not in extras][-keep:]
        for step in set(steps) - {*recent, newest, bests[-1] and bests[-1]["step"]}:
            self.checkpoint_path(step).unlink(missing_ok=True)

    def close(self) -> None:
        for file in (self._events, self._times, self._log):
            with suppress(OSError):  # A line that would not go has been reported.
                if file:
                    file.close()

    def _set_aside_after(self, step: int) -> None:
        for path in (self.checkpoint_path(x) for x in reversed(self._saved_steps()) if x > step):
            try:
                checkpoint.verify(path)
            except checkpoint.Damaged:
                path.replace(path.with_name(f"damaged-{path.name}.bad"))
                continue
            raise UsageError(f"another job wrote {path} while this one started. Start this again.")

    def _lock(self, file: IO[str]) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"another job is running in {self.path}. Pass another --out."
            ) from None

    def _saved_steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{8,})\.h5", x.name) for x in self._checkpoints.glob("*"))
        return sorted(int(name[1]) for name in names if name)


def _append(file: IO[str] | None, line: records.Line) -> None:
    if file:
        with _appending_to(file.name):
            print(json.dumps(line), file=file, flush=True)


@contextmanager
def _appending_to(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobError(
            f"cannot write {path}: {error.strerror}. Earlier checkpoints stand."
        ) from None


def _cut_back(file: IO[str], step: int, owes_validation: bool) -> None:
    with Path(file.name).open("rb") as lines:
        kept = itertools.takewhile(lambda line: _logged_by(line, step, owes_validation), lines)
        file.truncate(sum(map(len, kept)))


def _logged_by(line: bytes, step: int, owes_validation: bool) -> bool:
    """Whole lines that are not ours stay."""
    try:
        entry = json.loads(line)
        stays = entry["step"] + (owes_validation and entry["split"] == "val") <= step
    except (ValueError, KeyError, TypeError):
        stays = b"\0" not in line  # A crash of the host may leave zeros.
    return line.endswith(b"\n") and bool(stays)
