"""A run's metrics as a TensorBoard event file."""

import time
from importlib.util import find_spec
from pathlib import Path

from bspmpi.errors import UsageError
from bspmpi.storage import records

FOLDER = "tensorboard"


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise UsageError("--tensorboard needs the extra of that name: `pip install tensorboard`.")


class EventFile:
    """Replaces the run's last one, starting from metrics.jsonl, so no step is ever there twice."""

    def __init__(self, run: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        lines, folder = records.read_metrics(run), run / FOLDER
        folder.mkdir(exist_ok=True)
        for old in folder.glob("events.out.tfevents.*.bspmpi"):
            old.unlink()
        self._origin = time.time() - (lines[-1]["seconds"] if lines else 0)
        # An open TensorBoard moves on only to a file whose name sorts later.
        self._file = (folder / f"events.out.tfevents.{time.time():.6f}.bspmpi").open("wb", 0)
        self._event, self._records = Event, RecordWriter(self._file)
        self._write(self._origin, file_version="brain.Event:2")
        # It then forgets what it has read of this run.
        self._write(self._origin, step=0, session_log={"status": SessionLog.START})
        for line in lines:
            self.add(line)

    def add(self, line: records.Line) -> None:
        values = [
            {"tag": f"{line['split']}/{name}", "simple_value": value}
            for name, value in records.figures(line).items()
        ]
        self._write(self._origin + line["seconds"], step=line["step"], summary={"value": values})

    def close(self) -> None:
        self._file.close()

    def _write(self, moment: float, **content: object) -> None:
        self._records.write(self._event(wall_time=moment, **content).SerializeToString())
