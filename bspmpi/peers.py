"""How a layer deep in a network reaches the other ranks, under `--sync-bn`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import jax

from bspmpi.errors import UsageError
from bspmpi.exchanger.link import Link

_link: ContextVar[Link | None] = ContextVar("link", default=None)


@contextmanager
def sharing_statistics(link: Link) -> Iterator[None]:
    token = _link.set(link)
    try:
        # A trace can be cut only at its top level, so inner functions and scans are spelt out.
        with jax.disable_jit(), _refusing_flaxs_own():
            yield
    finally:
        _link.reset(token)


def _refusing_flaxs_own() -> AbstractContextManager[Any]:
    if not (linen := sys.modules.get("flax.linen")):
        return nullcontext()

    def checked(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, linen.BatchNorm):
            raise UsageError(
                "--sync-bn cannot reach flax.linen.BatchNorm. Use bspmpi.models.layers.BatchNorm "
                "in its place, or leave the option out."
            )
        return method(*args, **kwargs)

    return linen.intercept_methods(checked)  # type: ignore[no-any-return]


def statistics_link() -> Link | None:
    """The link over which to pool batch statistics, or None to keep them to this rank."""
    if link := _link.get():
        link.pools_statistics = True
    return link
