"""What a run's folder says of it so far, as curves that are short enough to draw."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bspmpi.errors import UsageError
from bspmpi.options import read_toml
from bspmpi.storage import records

_MOST_POINTS = 400

Floats = NDArray[np.float64]


class Curve(NamedTuple):
    steps: Floats
    seconds: Floats
    values: Floats


class RankTimes(NamedTuple):
    hosts: list[str]
    seconds: dict[str, Floats]  # for each part of a step, each rank's


class History:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        try:
            if not (folder / records.METRICS).is_file():
                raise UsageError(_no_run(folder))
            self.lines = records.read_metrics(folder)
            self.times = _rank_times(list(records.read_lines(folder / records.TIMES)))
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}.") from None
        config = folder / records.CONFIG
        self.options = _flat(read_toml(config)) if config.exists() else {}
        self._points: dict[tuple[str, str], list[tuple[float, ...]]] = {}
        for line in self.lines:
            for metric, value in records.figures(line).items():
                point = (line["step"], line["seconds"], value, line["samples"])
                self._points.setdefault((line["split"], metric), []).append(point)

    @property
    def metrics(self) -> list[str]:
        return [metric for _, metric in self._points]

    def curve(self, split: str, metric: str) -> Curve:
        return _shortened(self._points.get((split, metric), []))

    def latest(self, split: str, metric: str) -> float | None:
        line = next((x for x in reversed(self.lines) if x["split"] == split), {})
        return line.get(metric)

    def throughput(self) -> Curve:
        """Samples a second from line to line. The first line holds start-up, and is left out."""
        points, since, samples = [], None, 0
        for line in self.lines:
            if line["split"] == "train":
                samples += line["samples"]
                if since and (seconds := line["seconds"] - since["seconds"]) <= 0:
                    continue  # Quicker than the log's clock: it goes with the next line.
                if since:
                    points.append((line["step"], line["seconds"], samples / seconds, seconds))
                since, samples = line, 0
            elif since and not samples and line["step"] == since["step"]:
                since = line
        return _shortened(points)


def read_histories(paths: Sequence[str]) -> list[History]:
    """Each is named by what sets its path apart."""
    given = {Path(path).expanduser().resolve(): Path(path).expanduser() for path in paths}
    names = [whole.name for whole in given]
    if len(set(names)) < len(names):
        common = os.path.commonpath([whole.parent for whole in given])
        names = [str(whole.relative_to(common)) for whole in given]
    return list(map(History, given.values(), names))


def _no_run(folder: Path) -> str:
    if not folder.is_dir():
        return f"there is no folder {folder}. Name a run's folder, such as one under runs/."
    inner = next(folder.glob(f"*/{records.METRICS}"), None)
    hint = f"Name the runs inside it, such as {inner.parent}" if inner else "Has its run started?"
    return f"{folder} holds no {records.METRICS}. {hint}"


def _shortened(points: Sequence[tuple[float, ...]]) -> Curve:
    """Weighted means of neighbours. A point is a step, a time, a value and a weight."""
    steps, seconds, values, weights = np.array(points, float).reshape(-1, 4).T
    if len(points) <= _MOST_POINTS:
        return Curve(steps, seconds, values)
    edges = np.linspace(0, len(points), _MOST_POINTS + 1).astype(int)
    means = np.add.reduceat(values * weights, edges[:-1]) / np.add.reduceat(weights, edges[:-1])
    return Curve(steps[edges[1:] - 1], seconds[edges[1:] - 1], means)


def _rank_times(lines: list[records.Line]) -> RankTimes | None:
    """Over the launches that had the last one's rank count."""
    if not (lines := [line for line in lines if line.get("hosts")]):
        return None
    hosts = lines[-1]["hosts"]
    alike = [line for line in lines if len(line["hosts"]) == len(hosts)]
    rows = {part: [line[part] for line in alike if part in line] for part in records.TIME_PARTS}
    return RankTimes(hosts, {part: np.sum(row, axis=0) for part, row in rows.items() if row})


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    config = {name: value for name, value in config.items() if name != "run"}
    tables = {name: value for name, value in config.items() if isinstance(value, dict)}
    inner = {f"{name}.{key}": x for name, table in tables.items() for key, x in table.items()}
    return {name: value for name, value in config.items() if name not in tables} | inner
