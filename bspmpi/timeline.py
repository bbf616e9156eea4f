"""What this process did when, kept only under `--profile`."""

import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

_MOST_SPANS = 200_000


class Span(NamedTuple):
    name: str
    thread: str
    start: float  # by `perf_counter`, which a host's processes share
    end: float


_spans: list[Span] | None = None


def begin() -> None:
    global _spans
    _spans = []


def add(name: str, start: float) -> None:
    """Something that this thread has just finished."""
    if _spans is not None and len(_spans) < _MOST_SPANS:
        _spans.append(Span(name, threading.current_thread().name, start, time.perf_counter()))


def end() -> list[Span]:
    global _spans
    spans, _spans = _spans or [], None
    return spans


def chrome_events(spans: list[Span], rank: int, host: str, origin: float) -> Iterator[Any]:
    process = {"pid": rank + 1}
    yield {**process, "ph": "M", "name": "process_name", "args": {"name": f"rank {rank} on {host}"}}
    names = sorted({span.thread for span in spans})
    threads = {name: (rank + 1) * 1000 + number for number, name in enumerate(names)}
    for name, thread in threads.items():
        yield {**process, "tid": thread, "ph": "M", "name": "thread_name", "args": {"name": name}}
    for span in spans:
        start, end = (round(1e6 * (moment - origin)) for moment in (span.start, span.end))
        when = {"ts": start, "dur": end - start}
        yield {**process, "tid": threads[span.thread], "ph": "X", "name": span.name, **when}
