"""One comparison, from its options to its files."""

import dataclasses
import json
import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bspmpi.cluster.devices import claim_devices
from bspmpi.cluster.ranks import Cluster
from bspmpi.comparison.exchanges import Payload, Probe
from bspmpi.comparison.steps import measure_steps
from bspmpi.comparison.timing import burst_for, interleaved
from bspmpi.compiler.xla import keep_compiled_code
from bspmpi.errors import Unavailable, UsageError
from bspmpi.exchanger.rules import RULES, LocalRule
from bspmpi.exchanger.strategy import Strategy, connect_early, parse_exchange
from bspmpi.exchanger.transports import TRANSPORTS
from bspmpi.files import replacing
from bspmpi.options import CompareOptions
from bspmpi.reports.comparison import Row, draw, table
from bspmpi.settings import stated
from bspmpi.storage.run_folder import RunFolder
from bspmpi.text import counted, parse_size, size
from bspmpi.training import banner
from bspmpi.training.alike import check_launch
from bspmpi.training.job import Job
from bspmpi.training.starting import initial_state

EVERY_STRATEGY = (
    *(name + wire for name in TRANSPORTS if name != "auto" for wire in ("", "16")),
    *(name for name in RULES if name != "cdd"),
)
_CHART_TYPES = (".png", ".svg", ".pdf")

Opened = dict[str, Strategy | Unavailable]


def run(cluster: Cluster, config: str | None, given: Mapping[str, Any]) -> list[Row]:
    check_launch(cluster, config, CompareOptions.checked(given))
    options = CompareOptions.of(stated(CompareOptions, cluster, config, given))
    sizes = [parse_size(text) for text in options.sizes]
    cluster.from_first(lambda: _check(options))
    cluster.watchdog.stall_timeout = options.stall_timeout
    claim_devices(cluster)
    keep_compiled_code(cluster.node.rank == 0)
    connect_early(cluster, options.exchange)
    wanted = {
        text: parse_exchange(text, options.sync_every)
        for text in options.exchange or EVERY_STRATEGY
    }
    opened: Opened = {}
    for text, strategy in wanted.items():
        try:
            opened[text] = strategy.open(cluster)
        except Unavailable as reason:
            opened[text] = reason

    rows = []
    for nbytes in sizes:
        like = jax.ShapeDtypeStruct((-(-nbytes // 4),), np.float32)
        measured = _measure_exchanges(cluster, options, opened, like)
        rows += _show(cluster, f"{size(nbytes)} of float32", measured)
    if not sizes:
        rows = _compare_on_model(cluster, options, opened)
    cluster.from_first(lambda: _write(cluster, options, rows))
    return rows


def _check(options: CompareOptions) -> None:
    if options.steps and (options.exchange_only or options.sizes):
        raise UsageError("--steps would have no effect when only the exchange is timed. Drop one.")
    if options.chart and options.chart.suffix.lower() not in _CHART_TYPES:
        raise UsageError(f"--chart must end in one of {', '.join(_CHART_TYPES)}.")
    for path in filter(None, (options.json, options.chart)):
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        if path.is_dir() or not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise UsageError(f"cannot write the file {path}. Choose another path.")


def _compare_on_model(cluster: Cluster, options: CompareOptions, opened: Opened) -> list[Row]:
    with closing(Job(cluster, options)) as job:
        job.batches.start(range(1))
        start = initial_state(job)
        banner.show(job, banner.job_facts(job, start.params))
        rows = _measure_exchanges(cluster, options, opened, start.params)
        entries = [(row, opened[row.exchange]) for row in rows if not row.skipped]
        if entries and not options.exchange_only:
            measure_steps(job, options, start, entries)  # type: ignore[arg-type]
    return _show(cluster, "", rows)


def _measure_exchanges(
    cluster: Cluster, options: CompareOptions, opened: Opened, like: Any
) -> list[Row]:
    payload = Payload(cluster, like, options.seed)
    rows, probes = [], []
    for text, strategy in opened.items():
        row = Row(text, payload_bytes=payload.nbytes)
        rows.append(row)
        try:
            if isinstance(strategy, Unavailable):
                raise strategy
            probe = Probe(strategy, payload)
        except Unavailable as reason:
            row.skipped = str(reason)
            continue
        probes.append(probe)
        row.resolved = str(strategy)
        row.sync_every = strategy.rule.sync_every if isinstance(strategy.rule, LocalRule) else 1
        row.bytes_sent = probe.bytes_sent / row.sync_every
        if strategy.rule_name == "cdd":
            row.exact = strategy.transport.wire_bits == 32
            row.max_error = probe.largest_error()

    samples = interleaved(cluster, probes, options.repeats, burst_for(payload.nbytes))
    for row, times in zip((row for row in rows if not row.skipped), samples, strict=True):
        low, median, high = map(float, np.percentile(times, (25, 50, 75)))
        row.exchange_ms, row.exchange_spread_ms = median, high - low
        if row.max_error is not None:
            row.bus_gb_per_s = 2 * (1 - 1 / cluster.size) * payload.nbytes / median / 1e6
    return rows


def _show(cluster: Cluster, heading: str, rows: list[Row]) -> list[Row]:
    if ran := [row for row in rows if not row.skipped]:
        min(ran, key=lambda row: row.cost_ms).fastest = True
    alone = "\nnote: one rank exchanges nothing. Start more with mpirun -n." * (cluster.size == 1)
    cluster.say("\n" + f"{heading}\n{table(rows)}{alone}".lstrip("\n"))
    return rows


def _write(cluster: Cluster, options: CompareOptions, rows: list[Row]) -> None:

    name = "sizes" if options.sizes else options.model_name
    json_path = options.json or RunFolder.new_path(f"compare-{name}") / "compare.json"
    chart_path: Path = options.chart or json_path.with_suffix(".png")
    for path in (json_path, chart_path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(json_path) as partial:
        partial.write_text(json.dumps([dataclasses.asdict(row) for row in rows], indent=1))
    with replacing(chart_path) as partial:
        title = f"{name} on {counted(cluster.size, 'rank')}"
        draw(rows, title, bool(options.steps), partial, chart_path.suffix[1:].lower())
    cluster.say(f"wrote {json_path} and {chart_path}")
