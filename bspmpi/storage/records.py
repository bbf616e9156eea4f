"""A run folder's records that grow a line at a time, and their copy for TensorBoard."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bspmpi.errors import UsageError

CONFIG, METRICS, TIMES = "config.toml", "metrics.jsonl", "times.jsonl"
UNSPLIT = "compute, wait and exchange"  # where all three are inside one compiled program
TIME_PARTS = ("load", "compute", "wait", "exchange", UNSPLIT)
WHEN = ("split", "step", "epoch", "seconds", "samples")
BYTES_SENT = "bytes_sent"

Line = dict[str, Any]

EVENTS = "tensorboard"


def read_lines(path: Path) -> Iterator[Line]:
    """Passes over a line that is still being written, and any that a user has added."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:
                continue
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line


def read_metrics(folder: Path) -> Iterator[Line]:
    for line in read_lines(folder / METRICS):
        is_timed = all(isinstance(line.get(name), int | float) for name in WHEN[1:])
        if is_timed and line.get("split") in ("train", "val"):
            yield line


def figures(line: Line) -> dict[str, float]:
    """A line's metrics and its rate, less those that were not finite."""
    others = (*WHEN, BYTES_SENT)
    return {k: x for k, x in line.items() if k not in others and isinstance(x, int | float)}


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise UsageError("--tensorboard needs the extra of that name: `pip install tensorboard`.")


class EventFile:
    """Replaces the run's last one, starting from metrics.jsonl, so no step is ever there twice."""

    def __init__(self, run: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = run / EVENTS
        folder.mkdir(exist_ok=True)
        for old in folder.glob("events.out.tfevents.*.bspmpi"):
            old.unlink()
        self._origin = time.time() - max((x["seconds"] for x in read_metrics(run)), default=0)
        # An open TensorBoard moves on only to a file whose name sorts later.
        self._file = (folder / f"events.out.tfevents.{time.time():.6f}.bspmpi").open("wb", 0)
        self._event, self._records = Event, RecordWriter(self._file)
        self._write(self._origin, file_version="brain.Event:2")
        # It then forgets what it has read of this run.
        self._write(self._origin, step=0, session_log={"status": SessionLog.START})
        for line in read_metrics(run):
            self.add(line)

    def add(self, line: Line) -> None:
        values = [
            {"tag": f"{line['split']}/{name}", "simple_value": value}
            for name, value in figures(line).items()
        ]
        self._write(self._origin + line["seconds"], step=line["step"], summary={"value": values})

    def close(self) -> None:
        self._file.close()

    def _write(self, moment: float, **content: object) -> None:
        self._records.write(self._event(wall_time=moment, **content).SerializeToString())
