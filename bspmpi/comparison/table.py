"""A comparison as plain text."""

import shlex
from collections.abc import Callable

from bspmpi.comparison.rows import Row
from bspmpi.units import size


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
