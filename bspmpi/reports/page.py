"""The `report` command: one HTML page, with no script and nothing to fetch."""

import io
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any, NamedTuple

import matplotlib as mpl
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bspmpi.errors import UsageError
from bspmpi.files import replacing, write_errors
from bspmpi.options import ReportOptions
from bspmpi.reports.history import Curve, History, RankTimes, read_histories
from bspmpi.storage import records
from bspmpi.text import counted, duration, speed

_MOST_CHARTED = 24
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff;
  max-width: 1150px; margin: 2em auto; padding: 0 1em }
h1 { overflow-wrap: anywhere } h2 { margin: 1.6em 0 .4em }
p { color: #555; margin: .3em 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)) }
figure { margin: .8em 0 0 } figcaption { font-weight: 600 } svg { width: 100%; height: auto }
.table { overflow: auto; max-height: 48em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25em 1.2em .25em 0; border-bottom: 1px solid #e6e6e6 }
i { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
.bar { display: flex; width: 24em; height: 1em }
"""
_PART_COLOURS = dict(
    zip(records.TIME_PARTS, ("#e69f00", "#0072b2", "#bbbbbb", "#cc79a7", "#009e73"), strict=True)
)

_CHART_STYLE: Any = {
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


def report(options: ReportOptions) -> None:
    if not options.runs:
        raise UsageError("name one or more RUN folders. See --help.")
    if options.out and options.out.suffix not in (".html", ".htm"):
        raise UsageError(f"--out must name an .html file, not {options.out}.")
    if options.tensorboard:
        records.require_tensorboard()
    runs = read_histories(options.runs)
    path, text = options.out or runs[0].folder / "report.html", page(runs)
    with replacing(path, "a report") as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")
    print(f"wrote {path}")
    if options.tensorboard:
        for run in runs:
            _write_events(run)


def page(runs: Sequence[History]) -> str:
    hues = colours(len(runs))
    labels = [_swatch(hue, run.name) for run, hue in zip(runs, hues, strict=True)]
    found = dict.fromkeys(name for run in runs for name in run.metrics if name != "lr")
    metrics = sorted(found, key=lambda name: (name != "loss", name != "accuracy"))
    title = escape(runs[0].name if len(runs) == 1 else counted(len(runs), "run"))
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<link rel="icon" href="data:,"><title>{title}</title><style>{_STYLE}</style></head>',
        f"<body><h1>{title}</h1><p>As of {time.strftime('%Y-%m-%d %H:%M %Z')}</p>",
        _summary(runs, labels, metrics[:2]),
        *_differences(runs, labels),
        *_learning(runs, hues, metrics),
        *_pace(runs, hues),
        "<h2>Each rank's time</h2>",
        *(_rank_table(label, run.times) for run, label in zip(runs, labels, strict=True)),
        "<h2>Options</h2>" if len(runs) == 1 else "<h2>Options in common</h2>",
        _table([], ([escape(k), row[0]] for k, row in _options(runs) if len(set(row)) == 1)),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _summary(runs: Sequence[History], labels: list[str], metrics: list[str]) -> str:
    columns = [(split, name) for name in metrics for split in ("train", "val")]
    heads = ["run", "step", "epoch", "time", "median pace"]
    rows = []
    for run, label in zip(runs, labels, strict=True):
        last = run.last or {"step": 0, "epoch": 0, "seconds": 0}
        progress = [_out_of(last[x], run.options.get(f"{x}s")) for x in ("step", "epoch")]
        rates, values = run.throughput().values, [run.latest(*column) for column in columns]
        rows.append(
            [label, *progress, duration(last["seconds"])]
            + [speed(float(np.median(rates))) if len(rates) else ""]
            + [f"{value:#.4g}" if isinstance(value, int | float) else "" for value in values]
        )
    return _table(heads + [escape(f"last {split} {name}") for split, name in columns], rows)


def _out_of(done: int, planned: Any) -> str:
    return f"{done:,}" + (f" of {planned:,}" if isinstance(planned, int) else "")


def _differences(runs: Sequence[History], labels: list[str]) -> Iterator[str]:
    if len(runs) > 1:
        yield "<h2>Differences</h2>"
        rows = [[escape(k), *row] for k, row in _options(runs) if len(set(row)) > 1 and k != "out"]
        yield _table(["", *labels], rows) if rows else "<p>The runs have the same options.</p>"


def _options(runs: Sequence[History]) -> Iterator[tuple[str, list[str]]]:
    each = [run.options | ({"ranks": len(run.times.hosts)} if run.times else {}) for run in runs]
    for name in sorted({name for options in each for name in options}):
        yield name, [_text(options[name]) if name in options else "&ndash;" for options in each]


def _learning(runs: Sequence[History], hues: list[str], metrics: list[str]) -> Iterator[str]:
    yield "<h2>Learning</h2>"
    if not metrics:
        yield "<p>No step has been logged yet.</p>"
        return
    yield '<p>Bold lines are validation, and faint ones training.</p><div class="charts">'
    for name in metrics[:_MOST_CHARTED]:
        traces = [
            Trace(curve, hue, faint=split == "train")
            for split in ("train", "val")
            for run, hue in zip(runs, hues, strict=True)
            if len((curve := run.curve(split, name)).values)
        ]
        yield _figure(f"{name} by step", chart(traces, by_time=False))
        yield _figure(f"{name} by time", chart(traces, by_time=True))
    yield "</div>"
    if rest := metrics[_MOST_CHARTED:]:
        yield f"<p>Not drawn: {escape(', '.join(rest))}.</p>"


def _pace(runs: Sequence[History], hues: list[str]) -> Iterator[str]:
    def figure(caption: str, curves: Iterable[Curve], lack: str) -> str:
        pairs = zip(curves, hues, strict=True)
        traces = [Trace(curve, hue, faint=False) for curve, hue in pairs if len(curve.values)]
        drawn = chart(traces, by_time=False, from_zero=True) if traces else f"<p>{lack}</p>"
        return _figure(caption, drawn)

    yield '<h2>Rate and throughput</h2><div class="charts">'
    yield figure("learning rate", (run.curve("train", "lr") for run in runs), "None is logged.")
    yield figure("throughput, samples/s", (x.throughput() for x in runs), "Too few lines so far.")
    yield "</div>"


def _rank_table(label: str, times: RankTimes | None) -> str:
    if not times:
        return f"<h3>{label}</h3><p>None is logged yet. It comes with an epoch or a checkpoint.</p>"
    rows = []
    for rank, host in enumerate(times.hosts):
        total = sum(each[rank] for each in times.seconds.values())
        shares = {part: each[rank] / total for part, each in times.seconds.items()}
        bar = "".join(
            f'<span style="width:{share:.2%};background:{_PART_COLOURS[part]}"></span>'
            for part, share in shares.items()
        )
        cells = [f"{share:.1%}" for share in shares.values()]
        rows.append(
            [str(rank), _text(host), duration(total), *cells, f'<div class="bar">{bar}</div>']
        )
    parts = [_swatch(_PART_COLOURS[part], part) for part in times.seconds]
    return f"<h3>{label}</h3>{_table(['rank', 'host', 'stepping', *parts, ''], rows)}"


def _figure(caption: str, content: str) -> str:
    return f"<figure><figcaption>{escape(caption)}</figcaption>{content}</figure>"


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Of cells that are already HTML."""
    lines = ["".join(f"<th>{head}</th>" for head in heads)] if heads else []
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    return f'<div class="table"><table>{"".join(f"<tr>{x}</tr>" for x in lines)}</table></div>'


def _swatch(colour: str, name: str) -> str:
    return f'<i style="background:{colour}"></i>{escape(name)}'


def _text(value: Any) -> str:
    return escape(value if isinstance(value, str) else json.dumps(value, default=str))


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
    with mpl.style.context(["default", _CHART_STYLE]):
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


def _write_events(run: History) -> None:
    folder = run.folder / records.EVENTS
    if run.options.get("tensorboard") and any(folder.glob("events.*")):  # It may be adding to it.
        print(f"the run itself keeps {folder} up to date")
        return
    with write_errors(folder):
        records.EventFile(run.folder).close()
    print(f"wrote {folder}")
