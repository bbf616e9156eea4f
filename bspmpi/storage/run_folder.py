"""The run folder. Only rank 0 touches it."""

import fcntl
import itertools
import json
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import tomli_w

from bspmpi.errors import UsageError
from bspmpi.files import PARTIAL_SUFFIX, replacing, write_errors
from bspmpi.options import LAUNCH, Options, TrainOptions, read_toml
from bspmpi.storage import checkpoint, records, version1
from bspmpi.training.config import OPTIONS, RunConfig, stated_in


def read_config(kind: type[Options], path: Path) -> tuple[dict[str, Any], Path | None]:
    """The options that a config file gives, and its folder if it is a run's own config.toml."""
    table, folder = read_toml(path), None
    beside = (path.with_name(name) for name in (checkpoint.FOLDER, records.METRICS))
    if path.name == records.CONFIG and any(map(Path.exists, beside)):
        folder = path.parent
        table = version1.config_table(table) if version1.is_run_config(table) else table
    return kind.checked(stated_in(table, folder), f" in {path}"), folder


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._config = path / records.CONFIG
        self._metrics = path / records.METRICS
        self._checkpoints = path / checkpoint.FOLDER
        self._records = (self._config, self._metrics, path / records.TIMES)
        self._log: IO[str] | None = None
        self._times: IO[str] | None = None
        self._events: records.EventFile | None = None

    @staticmethod
    def new_path(model_name: str) -> Path:
        """Makes the folder, so that jobs that start in the same second get one each."""
        stem = f"{model_name}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in itertools.count(1):
            path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
            with write_errors(path), suppress(FileExistsError):
                path.mkdir(parents=True)
                return path
        raise AssertionError

    def checkpoint_path(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:08}.h5"

    def grid_path(self, step: int) -> Path:
        return self.path / "samples" / f"step-{step:08}.png"

    def stated_options(self) -> dict[str, Any]:
        """Those in its config.toml, which the user may have edited."""
        if not self._config.exists():
            return {}
        values, _ = read_config(TrainOptions, self._config)
        return {name: x for name, x in values.items() if OPTIONS[name].lifetime is not LAUNCH}

    def config_of_lines(self) -> RunConfig | None:
        """Of the run that logged the folder's metrics, if it has any."""
        if not any(records.read_lines(self._metrics)) or not self._config.exists():
            return None
        table = read_toml(self._config)
        return RunConfig.from_table(table, self.path) if "run" in table else None

    def refuse_if_used(self) -> None:
        if any(map(os.path.lexists, self._records)) or self._saved_steps():
            raise UsageError(
                f"{self.path} already holds a run. Pass --resume to go on, or another --out."
            )

    def to_resume_from(self, say: Callable[[str], None]) -> checkpoint.Header | None:
        self._refuse_others_files()
        if self._metrics.exists():  # A running job would prune what is about to be read.
            with suppress(OSError), self._metrics.open("a") as log:
                self._lock(log)
        header = self.newest_intact(say, to_resume=True)
        best = header and header.progress.get("best")
        if header and best and not self.checkpoint_path(best["step"]).exists():
            header.progress["best"] = None
        return header

    def newest_header(self) -> checkpoint.Header | None:
        """Without reading the weights."""
        for step in reversed(self._saved_steps()):
            with suppress(checkpoint.Damaged):
                return checkpoint.read_header(self.checkpoint_path(step))
        return None

    def newest_intact(
        self, say: Callable[[str], None], to_resume: bool = False
    ) -> checkpoint.Header | None:
        faults = []
        for step in reversed(self._saved_steps()):
            path = self.checkpoint_path(step)
            try:
                header = checkpoint.verify(path)
            except checkpoint.Damaged as damage:
                faults.append(f"{path} is damaged ({damage})")
                continue
            if to_resume and not header.is_resumable:
                say(f"note: {path.name} has only the weights, so its steps are taken again.")
                continue
            for fault in faults:
                say(f"note: {fault}. Using {path.name}.")
            return header
        if faults:
            raise UsageError(
                f"no intact checkpoint: {faults[0]}. To start again, pass a new --out."
            )
        return None

    def open(self, config: RunConfig, step: int, owes_validation: bool) -> None:
        """Takes the folder for this job, and drops what was logged after `step`."""
        with write_errors(self.path):
            self._checkpoints.mkdir(parents=True, exist_ok=True)
            self._log = self._metrics.open("a+", encoding="utf-8", errors="replace")
            try:
                self._lock(self._log)
            except OSError:
                print(f"note: {self.path} cannot be locked, so keep other jobs out.", flush=True)
            self._set_aside_after(step)
            with replacing(self._config) as partial:
                partial.write_text(tomli_w.dumps(config.to_table()), encoding="utf-8")
            for leftover in self._checkpoints.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
            self._times = (self.path / records.TIMES).open("a", encoding="utf-8")
            _cut_back(self._log, step, owes_validation)
            _cut_back(self._times, step, owes_validation=False)
            self._events = records.EventFile(self.path) if config.tensorboard else None

    def log(self, line: records.Line) -> None:
        """Does nothing on the ranks that did not open the folder."""
        _append(self._log, line)
        if self._events:
            with write_errors(self.path / records.EVENTS):
                self._events.add(line)

    def log_times(self, line: records.Line) -> None:
        _append(self._times, line)

    def flush(self) -> None:
        """Called before a checkpoint, so that no crash leaves it ahead of the metrics."""
        assert self._log
        with write_errors(self._metrics):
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

    def _refuse_others_files(self) -> None:
        """Resuming rewrites config.toml and cuts the logs, so a run must have written them."""
        foreign = [path for path in self._records if path.is_symlink()]
        if not (foreign or self._saved_steps() or _is_run_config(self._config)):
            foreign = [path for path in self._records if path.exists() and path.stat().st_size]
        if foreign:
            raise UsageError(
                f"{foreign[0]} was not written by a bspmpi run in that folder, so it is left "
                "alone. Pass another --out."
            )

    def _set_aside_after(self, step: int) -> None:
        for path in (self.checkpoint_path(x) for x in reversed(self._saved_steps()) if x > step):
            try:
                is_resumable = checkpoint.verify(path).is_resumable
            except checkpoint.Damaged:
                path.replace(path.with_name(f"damaged-{path.name}.bad"))
                continue
            if is_resumable:
                raise UsageError(
                    f"another job wrote {path} while this one started. Start this again."
                )
            path.replace(path.with_name("best-before-resume.h5"))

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


def _is_run_config(path: Path) -> bool:
    try:
        table = read_toml(path)
    except UsageError:
        return False
    run = table.get("run")
    return version1.is_run_config(table) or (isinstance(run, dict) and "inferred" in run)


def _append(file: IO[str] | None, line: records.Line) -> None:
    if file:
        with write_errors(file.name):
            print(json.dumps(line), file=file, flush=True)


def _cut_back(file: IO[str], step: int, owes_validation: bool) -> None:
    with Path(file.name).open("rb") as lines:
        kept = itertools.takewhile(lambda line: _logged_by(line, step, owes_validation), lines)
        file.truncate(sum(map(len, kept)))


def _logged_by(line: bytes, step: int, owes_validation: bool) -> bool:
    """Whole lines that are not ours stay."""
    try:
        entry = json.loads(line)
        redone = owes_validation and entry["split"] == "val"
        stays = entry["step"] < step if redone else entry["step"] <= step
    except (ValueError, KeyError, TypeError):
        stays = b"\0" not in line  # A crash of the host may leave zeros.
    return line.endswith(b"\n") and bool(stays)
