"""`compare`: times exchange strategies in one launch, from the same weights and batches."""

import dataclasses
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bspmpi.cluster.devices import check_device
from bspmpi.cluster.ranks import Cluster
from bspmpi.compiler.rewriting import Target
from bspmpi.errors import Unavailable, UsageError
from bspmpi.exchanger.strategy import RULES, Strategy, parse_exchange
from bspmpi.exchanger.timing import Payload, Probe, burst_for, interleaved
from bspmpi.exchanger.transports import TRANSPORTS
from bspmpi.files import check_output, replacing, write_json
from bspmpi.loaders.loader import Stream
from bspmpi.model import Model
from bspmpi.options import CompareOptions, JobOptions, TrainOptions, layered
from bspmpi.reports.comparison import Row, draw, table
from bspmpi.storage.run_folder import RunFolder, read_config
from bspmpi.text import counted, facts_text, parse_size, size
from bspmpi.training import startup
from bspmpi.training.config import RunConfig, resolve
from bspmpi.training.logs import device_facts, job_facts
from bspmpi.training.metrics import Totals
from bspmpi.training.optimizers import make_optimizers
from bspmpi.training.state import TrainState, initial_state
from bspmpi.training.step import Step, make_step
from bspmpi.training.trainer import Trainer

EVERY_STRATEGY = (
    *(name + wire for name in TRANSPORTS if name != "auto" for wire in ("", "16")),
    *(name for name in RULES if name != "cdd"),
)
_DEFAULT_STEPS, _TIMED_IN_A_ROW = 8, 3
_CHART_TYPES = (".png", ".svg", ".pdf")

Opened = dict[str, Strategy | Unavailable]


def compare(cluster: Cluster, given: Mapping[str, Any]) -> None:
    config_file = given.get("config")
    given = CompareOptions.checked({name: x for name, x in given.items() if name != "config"})
    startup.check_launch(cluster, CompareOptions, config_file, given)
    saved: dict[str, Any] = {}
    if config_file:
        saved, _ = cluster.from_first(lambda: read_config(CompareOptions, Path(config_file)))
    options = CompareOptions.of(layered(saved, given))
    sizes = [parse_size(text) for text in options.sizes]
    cluster.from_first(lambda: _check(options))
    cluster.watchdog.stall_timeout = options.stall_timeout
    startup.start_devices(cluster, options.exchange or EVERY_STRATEGY)
    check_device(cluster)
    opened = _open_strategies(cluster, options)

    rows = []
    for nbytes in sizes:
        like = jax.ShapeDtypeStruct((-(-nbytes // 4),), np.float32)
        measured = _measure_exchanges(cluster, options, opened, like)
        rows += _show(cluster, f"{size(nbytes)} of float32", measured)
    if not sizes:
        rows = _show(cluster, "", _compare_on_model(cluster, options, opened))
    cluster.from_first(lambda: _write(cluster, options, rows))


def _check(options: CompareOptions) -> None:
    if options.steps and (options.exchange_only or options.sizes):
        raise UsageError("--steps would have no effect when only the exchange is timed. Drop one.")
    if options.chart and options.chart.suffix.lower() not in _CHART_TYPES:
        raise UsageError(f"--chart must end in one of {', '.join(_CHART_TYPES)}.")
    if options.json:
        check_output(options.json, "JSON results")
    if chart := options.chart or (options.json and options.json.with_suffix(".png")):
        check_output(chart, "a chart")


def _open_strategies(cluster: Cluster, options: CompareOptions) -> Opened:
    texts, opened = options.exchange or EVERY_STRATEGY, Opened()
    for text, spec in {text: parse_exchange(text, options.sync_every) for text in texts}.items():
        try:
            opened[text] = spec.open(cluster)
        except Unavailable as reason:
            opened[text] = reason
    return opened


def _compare_on_model(cluster: Cluster, given: CompareOptions, opened: Opened) -> list[Row]:
    # Without --steps these are the first steps of a whole run, and so of its warm-up.
    options = TrainOptions.of(
        {k: x for k, x in given.stated().items() if k in JobOptions.declared()}
    )
    with startup.start_loader(cluster, options.loaders) as loader:
        model, data = startup.model_on_data(cluster, loader, options)
        config = resolve(options, model, data.spec, cluster.size)
        view = data.views["train"]
        batches = loader.stream(view, config.sampler(cluster.rank, view.blocks()))
        batches.start(range(1))
        start = initial_state(cluster, model, data.spec, batches.peek(), config.seed)
        facts = job_facts(config, data, start.params, _target(config))
        cluster.say(facts_text(device_facts(cluster, config) | facts))
        rows = _measure_exchanges(cluster, given, opened, start.params)
        entries = [
            (row, strategy)
            for row in rows
            if not row.skipped and isinstance(strategy := opened[row.exchange], Strategy)
        ]
        if entries and not given.exchange_only:
            _measure_steps(cluster, given, config, model, batches, start, entries)
    return rows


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
        row.sync_every = strategy.sync_every or 1
        row.bytes_sent = probe.bytes_sent / row.sync_every
        if strategy.rule_text == "cdd":
            row.exact = strategy.transport.wire_bits == 32
            row.max_error = probe.largest_error()

    samples = interleaved(cluster, probes, options.repeats, burst_for(payload.nbytes))
    for row, times in zip((row for row in rows if not row.skipped), samples, strict=True):
        low, median, high = map(float, np.percentile(times, (25, 50, 75)))
        row.exchange_ms, row.exchange_spread_ms = median, high - low
        if row.max_error is not None:
            row.bus_gb_per_s = 2 * (1 - 1 / cluster.size) * payload.nbytes / median / 1e6
    return rows


def _measure_steps(
    cluster: Cluster,
    options: CompareOptions,
    config: RunConfig,
    model: Model,
    batches: Stream,
    start: TrainState,
    entries: list[tuple[Row, Strategy]],
) -> None:
    optimizers, target = make_optimizers(model, config), _target(config)
    steps: dict[Any, Step] = {}  # One a rule, so that its transports share compiled code.
    trainers: dict[str, Trainer] = {}

    def train(row: Row, strategy: Strategy, count: int) -> tuple[list[float], list[float]]:
        """Each step's loss and seconds. A state kept for each strategy would not fit in memory."""
        if (key := (strategy.rule_text, strategy.sync_every)) not in steps:
            steps[key] = make_step(model, optimizers, strategy.rule, config, target, strategy.delay)
        step = steps[key]
        state = step.completed(start)
        batches.start(range(count))
        batches.peek()
        if row.exchange not in trainers:
            cluster.say(f"compiling and timing {row.exchange}")
            trainers[row.exchange] = Trainer(config, step, strategy.transport, batches, state)
            trainers[row.exchange].compile()
        trainer, losses = trainers[row.exchange], []
        trainer.load(state)
        del state
        cluster.barrier()
        moments = [time.perf_counter()]
        for stepped in trainer.steps(count):
            moments.append(time.perf_counter())
            totals = Totals({**stepped.report.sums, "samples": config.batch_size / config.ranks})
            losses.append(totals.drain(model)["loss"])
        trainer.unload()
        return losses, np.diff(moments).tolist()

    rounds = range(math.ceil(options.repeats / _TIMED_IN_A_ROW))
    timed = [[train(*entry, 1 + _TIMED_IN_A_ROW)[1] for entry in entries] for _ in rounds]
    slowest = np.max(cluster.all_gather(timed), axis=0).swapaxes(0, 1)
    for (row, strategy), seconds in zip(entries, slowest, strict=True):
        # The first step touches fresh memory. A periodic exchange counts by its share.
        numbers = np.arange(1, 2 + _TIMED_IN_A_ROW)
        plain = (numbers > 1) & ((row.sync_every == 1) | (numbers % row.sync_every != 0))
        row.step_ms = 1000 * float(np.median(seconds[:, plain]))
        if strategy.delay:  # How much of the exchange is hidden shows only over whole periods.
            first = row.sync_every + strategy.delay
            count = row.sync_every * math.ceil(max(options.repeats, first) / row.sync_every)
            own = np.mean(train(row, strategy, first + count)[1][first:])
            row.step_ms = 1000 * float(max(cluster.all_gather(own)))
        elif row.sync_every > 1:
            row.step_ms += (row.exchange_ms or 0) / row.sync_every
        row.samples_per_s = 1000 * config.batch_size / row.step_ms

    count = options.steps or _DEFAULT_STEPS
    for row, strategy in entries:
        cluster.say(f"training {counted(count, 'step')} with {row.exchange}")
        losses, seconds = train(row, strategy, count)
        row.losses = [loss if math.isfinite(loss) else None for loss in losses]
        row.loss, row.seconds = row.losses[-1], np.cumsum(seconds).tolist()


def _target(config: RunConfig) -> Target:
    return Target.of(config, jax.default_backend())


def _show(cluster: Cluster, heading: str, rows: list[Row]) -> list[Row]:
    if ran := [row for row in rows if not row.skipped]:
        min(ran, key=lambda row: row.cost_ms).fastest = True
    cluster.say("\n" + "\n".join(filter(None, [heading, table(rows)])))
    if cluster.size == 1:
        cluster.say("note: one rank exchanges nothing. Start more with mpirun -n.")
    return rows


def _write(cluster: Cluster, options: CompareOptions, rows: list[Row]) -> None:
    name = "sizes" if options.sizes else options.model_name
    json_path = options.json or RunFolder.new_path(f"compare-{name}") / "compare.json"
    chart_path = options.chart or json_path.with_suffix(".png")
    write_json(json_path, [dataclasses.asdict(row) for row in rows], indent=1)
    with replacing(chart_path, "a chart") as partial:
        title = f"{name} on {counted(cluster.size, 'rank')}"
        draw(rows, title, bool(options.steps), partial, chart_path.suffix[1:].lower())
    cluster.say(f"wrote {json_path} and {chart_path}")
