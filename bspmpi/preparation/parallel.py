"""Work spread over the cores, with results in order and only a few waiting."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

from bspmpi.cluster.devices import allowed_cores

T = TypeVar("T")
R = TypeVar("R")

_GROUP = 16


def in_order(work: Callable[[T], R], items: Iterable[T], count: int, title: str) -> Iterator[R]:
    """Threads suffice, since decoding, scaling and encoding all release the GIL."""
    threads, remaining = len(allowed_cores()), iter(items)
    pending: deque[Future[list[R]]] = deque()
    # The bar is shown on a terminal only.
    with ThreadPoolExecutor(threads) as pool, tqdm(desc=title, total=count, disable=None) as bar:
        while (group := list(itertools.islice(remaining, _GROUP))) or pending:
            if group:
                pending.append(pool.submit(list, map(work, group)))
            if not group or len(pending) > 2 * threads:
                results = pending.popleft().result()
                bar.update(len(results))
                yield from results
