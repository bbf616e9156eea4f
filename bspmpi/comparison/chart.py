"""A comparison as a picture."""

import itertools
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from bspmpi.comparison.rows import Row


def draw(rows: list[Row], title: str, curves: bool, path: Path, file_type: str) -> None:
    rows = [row for row in rows if not row.skipped]
    names = list(dict.fromkeys(row.exchange for row in rows))
    looks = itertools.product(("-", "--", ":"), mpl.color_sequences["tab10"])
    styles = {
        name: {"linestyle": line, "color": colour}
        for name, (line, colour) in zip(names, itertools.cycle(looks))
    }
    with mpl.rc_context({"text.parse_math": False, "axes.grid": True, "axes.axisbelow": True}):
        figure = Figure(figsize=(11, 9 if curves else 5), layout="constrained")
        figure.suptitle(title)
        if len({row.payload_bytes for row in rows}) > 1:
            _sweep(figure.subplots(), rows, styles)
        else:
            stepped = any(row.step_ms for row in rows)
            panels = figure.subplots(1 + curves, 1 + stepped, squeeze=False)
            rows.sort(key=lambda row: -row.cost_ms)
            _bars(panels[0, 0], rows, "exchange_ms", "one exchange, ms")
            if stepped:
                _bars(panels[0, 1], rows, "step_ms", "a whole step, ms")
            if curves and stepped:
                _curves(panels[1, 0], panels[1, 1], rows[::-1], styles)
        if curves or len(rows) > len(names):
            figure.legend(loc="outside right lower")
        figure.savefig(path, format=file_type)


def _bars(axes: Any, rows: list[Row], attribute: str, label: str) -> None:
    bars = axes.barh(
        range(len(rows)),
        [getattr(row, attribute) for row in rows],
        tick_label=[row.exchange for row in rows],
        color=["tab:orange" if row.fastest else "tab:blue" for row in rows],
    )
    axes.bar_label(bars, fmt="%.4g", padding=3)
    axes.set(xlabel=label)
    axes.margins(x=0.12)
    axes.yaxis.grid(False)


def _curves(by_time: Any, by_bytes: Any, rows: list[Row], styles: dict[str, Any]) -> None:
    for row in rows:
        losses = np.array(row.losses, float)
        sent = np.arange(1, len(losses) + 1) * (row.bytes_sent or 0) / 1e6
        by_time.plot(row.seconds, losses, label=row.exchange, **styles[row.exchange])
        by_bytes.plot(sent, losses, **styles[row.exchange])
    by_time.set(xlabel="seconds", ylabel="training loss")
    by_bytes.set(xlabel="MB sent by the busiest rank", ylabel="training loss")


def _sweep(axes: Any, rows: list[Row], styles: dict[str, Any]) -> None:
    for name, style in styles.items():
        points = sorted((r.payload_bytes, r.exchange_ms) for r in rows if r.exchange == name)
        axes.loglog(*zip(*points, strict=True), marker="o", label=name, **style)
    axes.set(xlabel="payload, bytes", ylabel="one exchange, ms")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
