"""Quantities, tables and names as people read them."""

import re
from collections.abc import Sequence

from bspmpi.errors import UsageError, printable

_MOST_LISTED = 12


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def parse_size(text: str) -> int:
    """Bytes, from `4096`, `10kB` or `1.5GiB`."""
    match = re.fullmatch(r"(\d+\.?\d*) ?(?:([kmg])(i?))?b?", text.strip().lower())
    if not match or not float(match[1]):
        raise UsageError(f"{text!r} is not a size. Write it like 10kB, 4MB or 1GiB.")
    power = " kmg".index(match[2] or " ")
    return max(1, round(float(match[1]) * (1024 if match[3] else 1000) ** power))


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `1.5h`, `2h30m`, or Slurm's `1:30:00` and `2-12:00:00`."""
    number, text = r"(\d+\.?\d*)", text.strip().lower()
    spelt = rf"(?:{number} ?d)? ?(?:{number} ?h)? ?(?:{number} ?m(?:in)?)? ?(?:{number} ?s?)?"
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text) or re.fullmatch(spelt, text)
    parts = zip(match.groups("0") if match else (), (86400, 3600, 60, 1), strict=False)
    if not (seconds := sum(float(part) * unit for part, unit in parts)):
        raise UsageError(f"{text!r} is not a length of time. Write it like 600, 90m or 11:30:00.")
    return seconds


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest:02} s"
    return f"{minutes // 60} h {minutes % 60:02} min"


def speed(rate: float) -> str:
    return f"{rate:,.{0 if rate >= 100 else 1}f} samples/s"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(items: Sequence[str], separator: str = ", ") -> str:
    """The first few, for a message."""
    text = separator.join(items[:_MOST_LISTED])
    return text if len(items) <= _MOST_LISTED else f"{text} and {len(items) - _MOST_LISTED:,} more"


def facts_text(facts: dict[str, str]) -> str:
    return "\n".join(printable(f"{name:9} {text}") for name, text in facts.items())


def ranks_text(ranks: list[int]) -> str:
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {listed([str(rank) for rank in ranks])}"


def aligned(rows: list[list[str]]) -> str:
    """A table whose first column is flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


def as_cell(text: str) -> str:
    """A name in a table that a spreadsheet may open, which would run a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    if is_formula and not re.fullmatch(r"[-+]?\d+", text):
        text = "'" + text
    return printable(text)
