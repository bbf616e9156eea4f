"""What a run's folder says of it so far, as curves that are short enough to draw."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bspmpi.errors import UsageError
from bspmpi.options import read_toml
from bspmpi.storage import records

_MOST_POINTS = 400
_THROUGHPUT = ("", "throughput")

Floats = NDArray[np.float64]
Point = tuple[float, float, float, float]  # a step, a time, a value and a weight


class Curve(NamedTuple):
    steps: Floats
    seconds: Floats
    values: Floats


class RankTimes(NamedTuple):
    hosts: list[str]
    seconds: dict[str, Floats]  # for each part of a step, each rank's


class _Means:
    """Weighted means of neighbours, for a curve whose number of points is known."""

    def __init__(self, count: int) -> None:
        self._ends = np.linspace(0, count, min(count, _MOST_POINTS) + 1).astype(int)[1:].tolist()
        self._is_short = count <= _MOST_POINTS
        self._points: list[tuple[float, float, float]] = []
        self._seen, self._total, self._weight = 0, 0.0, 0.0

    def add(self, step: float, seconds: float, value: float, weight: float) -> None:
        self._seen += 1
        self._total += value * weight
        self._weight += weight
        # A running job may have added points since they were counted.
        if self._seen <= self._ends[-1] and self._seen == self._ends[len(self._points)]:
            mean = value if self._is_short or not self._weight else self._total / self._weight
            self._points.append((step, seconds, mean))
            self._total = self._weight = 0.0

    def curve(self) -> Curve:
        return Curve(*np.array(self._points, float).reshape(-1, 3).T)


class History:
    """It reads the metrics twice, to count points and then to average them, and keeps no lines."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.last: records.Line | None = None
        self._latest: dict[str, records.Line] = {}
        try:
            if not (folder / records.METRICS).is_file():
                raise UsageError(_no_run(folder))
            counts = Counter(key for key, _ in self._points())
            self._means = {key: _Means(count) for key, count in counts.items()}
            for key, point in self._points():
                if key in self._means:
                    self._means[key].add(*point)
            self.times = _rank_times(records.read_lines(folder / records.TIMES))
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}.") from None
        config = folder / records.CONFIG
        self.options = _flat(read_toml(config)) if config.exists() else {}

    @property
    def metrics(self) -> list[str]:
        return [metric for split, metric in self._means if (split, metric) != _THROUGHPUT]

    def curve(self, split: str, metric: str) -> Curve:
        return self._means.get((split, metric), _Means(0)).curve()

    def latest(self, split: str, metric: str) -> float | None:
        return self._latest.get(split, {}).get(metric)

    def throughput(self) -> Curve:
        """Samples a second from line to line. The first line holds start-up, and is left out."""
        return self.curve(*_THROUGHPUT)

    def _points(self) -> Iterator[tuple[tuple[str, str], Point]]:
        since, samples = None, 0
        for line in records.read_metrics(self.folder):
            self.last = self._latest[line["split"]] = line
            step, now = line["step"], line["seconds"]
            for metric, value in records.figures(line).items():
                yield (line["split"], metric), (step, now, value, line["samples"])
            if line["split"] == "train":
                samples += line["samples"]
                if since and (seconds := now - since["seconds"]) <= 0:
                    continue  # Quicker than the log's clock: it goes with the next line.
                if since:
                    yield _THROUGHPUT, (step, now, samples / seconds, seconds)
                since, samples = line, 0
            elif since and not samples and step == since["step"]:
                since = line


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


def _rank_times(lines: Iterable[records.Line]) -> RankTimes | None:
    """Over the launches that had the last one's rank count."""
    hosts: list[str] = []
    by_count: dict[int, dict[str, Floats]] = {}
    for line in lines:
        if line.get("hosts"):
            hosts = line["hosts"]
            sums = by_count.setdefault(len(hosts), {})
            for part in line.keys() & records.TIME_PARTS:
                sums[part] = sums.get(part, 0) + np.array(line[part], float)
    if not hosts:
        return None
    return RankTimes(hosts, {part: sums[part] for part in records.TIME_PARTS if part in sums})


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    config = {name: value for name, value in config.items() if name != "run"}
    tables = {name: value for name, value in config.items() if isinstance(value, dict)}
    inner = {f"{name}.{key}": x for name, table in tables.items() for key, x in table.items()}
    return {name: value for name, value in config.items() if name not in tables} | inner
