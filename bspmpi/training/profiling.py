"""`--profile`: every rank's and loader's timeline in one file, in Chrome's trace format."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bspmpi import timeline
from bspmpi.errors import JobError
from bspmpi.files import replacing
from bspmpi.training.job import Job


def write_profile(job: Job, path: Path, started: float) -> None:
    cluster = job.cluster
    cluster.watchdog.at("writing the profile")
    spans = timeline.end()
    for number, theirs in enumerate(job.loader.call_each(timeline.end)):
        spans += [span._replace(thread=f"loader {number}") for span in theirs]
    # Hosts' clocks differ, so each is set by the moment that all leave a barrier.
    cluster.barrier()
    origin = (now := time.perf_counter()) - cluster.broadcast(now - started)
    own = json.dumps(list(_events(spans, cluster.rank, cluster.hosts[cluster.rank], origin)))
    lots = [
        cluster.hand_over(own, rank, 0)[1:-1]
        for rank in range(cluster.size)
        if cluster.rank in (0, rank)
    ]

    def write() -> None:
        try:
            with replacing(path) as partial:
                partial.write_text(f'{{"traceEvents": [{",".join(lots)}]}}')
        except OSError as error:
            raise JobError(f"cannot write {path}: {error.strerror}.") from None

    cluster.from_first(write)
    cluster.say(f"wrote {path}, which Perfetto opens")


def _events(spans: list[timeline.Span], rank: int, host: str, origin: float) -> Iterator[Any]:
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
