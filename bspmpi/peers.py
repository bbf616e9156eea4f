"""How a layer deep in a network reaches the other ranks, under `--sync-bn`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax

from bspmpi.exchanger.link import Link

_link: ContextVar[Link | None] = ContextVar("link", default=None)


@contextmanager
def sharing_statistics(link: Link) -> Iterator[None]:
    token = _link.set(link)
    try:
        # A trace can be cut only at its top level, so inner functions and scans are spelt out.
        with jax.disable_jit():
            yield
    finally:
        _link.reset(token)


def statistics_link() -> Link | None:
    """The link over which to pool batch statistics, or None to keep them to this rank."""
    if link := _link.get():
        link.pools_statistics = True
    return link
