"""Curves as SVG that goes inside a page."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bspmpi.reporting.history import Curve

_STYLE: Any = {
    "svg.fonttype": "none",
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}
_TIME_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
_MOST_MARKED = 40
_LOG_SCALE_RATIO = 100


class Trace(NamedTuple):
    curve: Curve
    colour: str
    faint: bool


def colours(count: int) -> list[str]:
    choices = mpl.color_sequences["tab10"]
    if count > len(choices):
        choices = [mpl.colormaps["turbo"](number / (count - 1)) for number in range(count)]
    return [mpl.colors.to_hex(colour) for colour in choices[:count]]


def chart(traces: Sequence[Trace], by_time: bool, from_zero: bool = False) -> str:
    longest = max(trace.curve.seconds.max() for trace in traces)
    unit, length = next((x for x in _TIME_UNITS if longest > 3 * x[1]), _TIME_UNITS[-1])
    least = min(trace.curve.values.min() for trace in traces)
    most = max(trace.curve.values.max() for trace in traces)
    with mpl.style.context(["default", _STYLE]):
        figure = Figure(figsize=(6, 3.2))
        figure.subplots_adjust(left=0.13, right=0.97, bottom=0.15, top=0.94)
        axes = figure.subplots()
        for curve, colour, faint in traces:
            axes.plot(
                curve.seconds / length if by_time else curve.steps, curve.values, color=colour,
                alpha=0.45 if faint else 1, linewidth=1 if faint else 1.8, markersize=3.5,
                marker="o" if len(curve.values) <= (1 if faint else _MOST_MARKED) else "",
            )  # fmt: skip
        axes.set_xlabel(unit if by_time else "step")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=not by_time))
        if from_zero:
            axes.set_ylim(0, 1.08 * most or 1)
        elif 0 < least < most / _LOG_SCALE_RATIO:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return "<svg" + text.getvalue().partition("<svg")[2]
