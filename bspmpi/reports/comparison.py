"""What `compare` finds for each strategy, as a table and as a chart."""

import itertools
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bspmpi.text import size


@dataclass
class Row:
    exchange: str  # as given
    resolved: str | None = None
    skipped: str | None = None
    payload_bytes: int | None = None  # the gradients' size
    sync_every: int = 1  # steps from one exchange to the next
    exact: bool = False  # whether it means to give the mean gradient, at full width
    exchange_ms: float | None = None
    exchange_spread_ms: float | None = None  # between the quartiles
    bus_gb_per_s: float | None = None
    bytes_sent: float | None = None  # by the busiest rank, in an average step
    max_error: float | None = None
    step_ms: float | None = None
    samples_per_s: float | None = None
    loss: float | None = None
    fastest: bool = False
    losses: list[float | None] = field(default_factory=list)  # of each step; None if not finite
    seconds: list[float] = field(default_factory=list)  # at which each step ended

    @property
    def cost_ms(self) -> float:
        """A step's time if it was measured, and otherwise the exchange's share of one."""
        return self.step_ms or (self.exchange_ms or 0) / self.sync_every


def _milliseconds(value: float) -> str:
    return f"{value:,.{3 if value < 1 else 2 if value < 10 else 1}f}"


_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "exchange ms": ("exchange_ms", _milliseconds),
    "spread": ("exchange_spread_ms", _milliseconds),
    "bus GB/s": ("bus_gb_per_s", "{:.2f}".format),
    "sent a step": ("bytes_sent", size),
    "step ms": ("step_ms", _milliseconds),
    "samples/s": ("samples_per_s", "{:,.1f}".format),
    "max error": ("max_error", "{:.1e}".format),
    "loss": ("loss", "{:.4f}".format),
}


def table(rows: list[Row]) -> str:
    """The rows of one payload, fastest first, and what to make of them."""
    ran = sorted((row for row in rows if not row.skipped), key=lambda row: row.cost_ms)
    lines = _grid(ran) if ran else []
    if ran:
        lines += ["", f"* fastest: --exchange {shlex.quote(ran[0].exchange)}"]
        exact = next((row for row in ran if row.exact), ran[0])
        if exact is not ran[0]:
            lines.append(
                f"  fastest with exact gradients: --exchange {shlex.quote(exact.exchange)}"
            )
    reasons: dict[str, list[str]] = {}
    for row in rows:
        if row.skipped:
            reasons.setdefault(row.skipped, []).append(row.exchange)
    lines += [f"skipped {', '.join(names)}: {reason}" for reason, names in reasons.items()]
    return "\n".join(lines)


def _grid(rows: list[Row]) -> list[str]:
    names = [
        ["  exchange", *(("* " if row.fastest else "  ") + row.exchange for row in rows)],
        ["resolved", *(_resolved(row) for row in rows)],
    ]
    columns = [[cell.ljust(max(map(len, cells))) for cell in cells] for cells in names]
    for title, (attribute, show) in _COLUMNS.items():
        values = [getattr(row, attribute) for row in rows]
        if any(value is not None for value in values):
            cells = [title, *("-" if value is None else show(value) for value in values)]
            columns.append([cell.rjust(max(map(len, cells))) for cell in cells])
    return ["  ".join(cells) for cells in zip(*columns, strict=True)]


def _resolved(row: Row) -> str:
    short = (row.resolved or "").rpartition("/")[2]
    return short + (f" every {row.sync_every}" if row.sync_every > 1 else "")


def draw(rows: list[Row], title: str, curves: bool, path: Path, file_type: str) -> None:
    import matplotlib as mpl  # Only rank 0 pays for importing it.
    from matplotlib.figure import Figure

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
