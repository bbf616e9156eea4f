"""What this process did when, kept only under `--profile`."""

import threading
import time
from typing import NamedTuple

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
