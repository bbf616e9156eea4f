"""One training run, from its options to its last checkpoint."""

import dataclasses
import json
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from jax.stages import Compiled

from bspmpi import timeline
from bspmpi.cluster.devices import check_device
from bspmpi.cluster.ranks import Cluster
from bspmpi.cluster.signals import Stop
from bspmpi.compiler.cards import Allocation
from bspmpi.compiler.rewriting import Target
from bspmpi.errors import UsageError
from bspmpi.exchanger.strategy import Strategy, parse_exchange
from bspmpi.exchanger.transports.base import Transport, shapes_of
from bspmpi.exchanger.transports.xla import AbsentNccl
from bspmpi.files import check_output, check_writable, replacing
from bspmpi.loaders.checks import check_channels, check_levels
from bspmpi.loaders.data import Data
from bspmpi.loaders.loader import Loader
from bspmpi.loaders.sampler import Sampler
from bspmpi.loaders.spec import DataInfo, Normalisation
from bspmpi.model import Batch, Model, build_model
from bspmpi.options import TrainOptions, layered
from bspmpi.storage.checkpoint import Header
from bspmpi.storage.records import require_tensorboard
from bspmpi.storage.run_folder import RunFolder
from bspmpi.storage.version1 import with_old_defaults
from bspmpi.storage.weights import Weights, read_weights
from bspmpi.text import duration, facts_text, parse_duration
from bspmpi.training import dry_run, startup
from bspmpi.training.callbacks import Callbacks
from bspmpi.training.checkpoints import Checkpoints, restore
from bspmpi.training.config import RunConfig, in_folder, resolve
from bspmpi.training.evaluation import SampleGrids, Validator
from bspmpi.training.fit import Callback, Result
from bspmpi.training.logs import Log, device_facts, job_facts, run_facts
from bspmpi.training.metrics import Monitor
from bspmpi.training.optimizers import make_optimizers
from bspmpi.training.resuming import resumed, saved_options
from bspmpi.training.sharding import like_whole
from bspmpi.training.state import (
    TrainState,
    initial_state,
    normalised,
    placeholders,
    planned_state,
    weight_shapes,
    with_pretrained,
)
from bspmpi.training.step import make_step
from bspmpi.training.trainer import Hooks, Trainer
from bspmpi.trees import bits_as_keys


def train(
    cluster: Cluster,
    config_file: str | Path | None,
    given: Mapping[str, Any],
    callbacks: Sequence[Callback],
    stop: Stop,
    on_ready: Callable[[], None],
) -> Result:
    options, earlier = _read_options(cluster, config_file, given)
    saved = earlier if options.resume else None  # Otherwise `--config` repeats that run.
    _start_clocks(cluster, options, stop)
    strategy = _open_strategy(cluster, options)
    transport = strategy.transport
    loaders = 1 if options.dry_run else options.loaders

    with startup.start_loader(cluster, loaders) as loader:
        # What the run is.
        model, data = startup.model_on_data(cluster, loader, options, earlier)
        config = resolve(
            options,
            model,
            data.spec,
            transport.ranks,
            strategy,
            earlier.config if earlier else None,
        )
        if saved:
            config = resumed(saved.config, saved.step, config)
        target = Target.of(config, transport.platform)
        optimizers = make_optimizers(model, config)
        step = make_step(model, optimizers, strategy.rule, config, target, strategy.delay)
        done, progress = (saved.step, saved.progress) if saved else (0, {})

        # Its first state.
        if options.profile:
            loader.call_each(timeline.begin)
        view = data.views["train"]
        batches = loader.stream(view, config.sampler(cluster.rank, view.blocks()))
        batches.start(range(done, config.total_steps + 1))
        cluster.watchdog.at("the model's init")
        state, facts = _first_weights(transport, options, model, data, batches.peek(), saved)
        if isinstance(transport, AbsentNccl):
            state = step.planned(state, done)
        elif saved and options.out:
            path = RunFolder(options.out).checkpoint_path(done)
            state = shapes_of(step.planned(state, done))  # Two at once may not fit in memory.
            state = restore(cluster, path, saved, state, step.own_parts)
        else:
            state = step.completed(state, cluster.rank)
        like = placeholders(like_whole(state.weights_only()))

        # Its programs. Tracing finds a model's faults, so it comes before anything is written.
        cluster.watchdog.at("tracing and compiling")
        trainer = Trainer(config, step, transport, batches, state)
        grids = (
            SampleGrids(model, target, batches.peek(), like, config.seed) if model.sample else None
        )
        validator = _validator(loader, config, model, target, data, strategy, like)
        unfit = data.spec.unfit_for_picking
        metrics = validator.metric_names if validator else []
        monitor = Monitor(options, model, metrics, not unfit, progress.get("best"))
        unvalidated = done == config.total_steps and not progress.get("validated", True)
        owes_validation = progress.get("owes_validation", False) or bool(validator and unvalidated)

        config = dataclasses.replace(config, strategy=str(strategy))  # `auto` has now chosen.
        facts = job_facts(config, data, like.params, target) | facts
        facts |= run_facts(config, monitor, unfit, saved)

        if options.dry_run:
            out = config.out or Path("runs")
            cluster.from_first(lambda: check_writable(out))
            cluster.from_first(lambda: _check_folder(config, done))
            cluster.say(facts_text(dry_run.place_facts(transport, config) | facts))
            programs = _compile(cluster, trainer, options.hlo)
            validation = validator.compile() if validator else []
            cluster.say(dry_run.report(config, transport, programs, validation))
            trainer.load(state)
            is_whole = not config.shard_optimizer or isinstance(transport, AbsentNccl)
            first = bits_as_keys(like_whole(state) if is_whole else trainer.weights())
            return Result(first.params, first.model_state, done, True, {}, out, cluster.rank)

        # The run itself.
        config, folder = _open_folder(cluster, config, done, owes_validation)
        header = Header(done, config, data.spec, progress)
        checkpoints = Checkpoints(transport, step.own_parts, folder, header, state)
        with closing(folder), closing(checkpoints):
            place = f"{folder.path}, resumed from step {done}" if saved else str(folder.path)
            cluster.say(facts_text(device_facts(cluster, config) | facts | {"run": place}))
            if done < config.total_steps:
                _compile(cluster, trainer, options.hlo)
                cluster.say(f"ready after {duration(time.perf_counter() - stop.started)}")
            log = Log(cluster, header, model, trainer.times, folder, stop.started)
            trainer.load(state, progress.get("bytes_sent", 0))
            del state
            on_ready()
            stop.catch(signal.SIGINT)
            scripts = Callbacks(cluster, callbacks)
            trainer.run(
                Hooks(log, validator, grids, monitor, checkpoints, scripts, stop), owes_validation
            )
        if options.profile:
            _write_profile(cluster, loader, folder.path / "profile.json", stop.started)

    final = bits_as_keys(trainer.weights())
    log.sign_off(trainer.step, trainer.finished, monitor)
    outcome = trainer.step, trainer.finished, log.validation, folder.path, cluster.rank
    return Result(final.params, final.model_state, *outcome)


def _read_options(
    cluster: Cluster, config_file: str | Path | None, given: Mapping[str, Any]
) -> tuple[TrainOptions, Header | None]:
    """Only rank 0 need see the config file and the run's folder."""
    given = TrainOptions.checked(given)
    startup.check_launch(cluster, TrainOptions, config_file, given)
    path = Path(config_file).expanduser() if config_file else None
    saved, earlier = cluster.from_first(lambda: saved_options(path, given, cluster.say))
    values = layered(saved, given)
    if earlier and earlier.config.first_version == 1 and values.get("resume"):
        values["exchange"] = with_old_defaults(values.get("exchange", earlier.config.exchange))
    firsts = cluster.broadcast({name: values.get(name) for name in ("out", "init")})
    options = TrainOptions.of(values | firsts)
    if options.tensorboard:
        cluster.from_first(require_tensorboard)
    hlo = options.hlo  # Only rank 0's counts.
    cluster.from_first(lambda: check_output(hlo, "a compiled program") if hlo else None)
    return options, earlier


def _start_clocks(cluster: Cluster, options: TrainOptions, stop: Stop) -> None:
    cluster.watchdog.stall_timeout = options.stall_timeout
    if options.time_limit:
        stop.limit = parse_duration(options.time_limit)
    timeline.end()  # An earlier run in this process may have left one going.
    if options.profile:
        timeline.begin()


def _open_strategy(cluster: Cluster, options: TrainOptions) -> Strategy:
    if isinstance(options.dry_run, bool):
        startup.start_devices(cluster, [options.exchange])
        strategy = parse_exchange(options.exchange, options.sync_every).open(cluster)
        check_device(cluster)
    else:
        allocation = Allocation.of(str(options.dry_run))
        dry_run.start_without_gpus(cluster)
        spec = parse_exchange(options.exchange, options.sync_every)
        strategy = spec.on_absent_gpus(cluster, allocation)
    if options.sync_every and not strategy.sync_every:
        raise UsageError(
            f"--sync-every would have no effect: {strategy.rule_name} exchanges at every step. "
            "Leave it out, or use --exchange avg."
        )
    if options.sync_every not in (None, strategy.sync_every):
        raise UsageError(
            f"--sync-every is {options.sync_every}, but --exchange has every="
            f"{strategy.sync_every}. Give only one."
        )
    return strategy


def _first_weights(
    transport: Transport,
    options: TrainOptions,
    model: Model,
    data: Data,
    batch: Batch,
    saved: Header | None,
) -> tuple[TrainState, dict[str, str]]:
    """With the banner's line on `--init`. For GPUs that are absent, only its shapes count."""
    cluster, source, facts = transport.cluster, None if saved else options.init, {}
    if source:
        weights = cluster.from_first(lambda: read_weights(source))
        _adopt_normalisation(model, data, weights, source)
    if isinstance(transport, AbsentNccl):
        state = planned_state(model, data.spec, batch)
    else:
        state = initial_state(cluster, model, data.spec, batch, options.seed)

    def shapes_for(classes: int) -> Any:
        known = {"classes": classes, "class_names": tuple(map(str, range(classes)))}
        other = build_model(options.model, options.set, DataInfo(data.info.ask, known))
        return weight_shapes(other, normalised(model, batch, state.normalisation))

    if source:
        state, facts["weights"] = with_pretrained(state, weights, source, data.spec, shapes_for)
    return state, facts


def _adopt_normalisation(model: Model, data: Data, weights: Weights, source: str) -> None:
    """The data takes on the normalisation that the weights were trained with."""
    own = data.spec.normalisation
    theirs = Normalisation.of(weights.normalisation) if weights.normalisation else None
    if own and theirs and model.images:
        for check in (check_channels, check_levels):
            check(own, theirs, "the data's images", f"the images behind {source}")
    elif own and theirs and len(own.mean) != len(theirs.mean):
        raise UsageError(f"{source} takes {len(theirs.mean)} features, not {len(own.mean)}.")
    if own and (theirs or not model.images):
        data.spec = dataclasses.replace(data.spec, normalisation=theirs)


def _validator(
    loader: Loader,
    config: RunConfig,
    model: Model,
    target: Target,
    data: Data,
    strategy: Strategy,
    like: TrainState,
) -> Validator | None:
    if not data.spec.validation:
        return None
    view, rank = data.views[data.spec.validation], strategy.transport.cluster.rank
    batch_size = config.micro_batch_size * config.ranks
    sampler = Sampler(view.count, batch_size, config.seed, rank, config.ranks, train=False)
    return Validator(model, target, strategy.transport, loader.stream(view, sampler), like)


def _compile(cluster: Cluster, trainer: Trainer, hlo: Path | None) -> dict[str, list[Compiled]]:
    programs = trainer.compile()

    def write() -> None:
        if hlo:
            with replacing(hlo, "a compiled program") as partial:
                partial.write_text("\n".join(piece.as_text() or "" for piece in programs["step"]))

    cluster.from_first(write)
    return programs


def _check_folder(config: RunConfig, step: int) -> None:
    if not config.out:
        return
    folder = RunFolder(config.out)
    if not config.resume:
        folder.refuse_if_used()
    elif not step and (before := folder.config_of_lines()):
        resumed(before, 0, config)  # Starting again drops its lines, so they must be this run's.


def _open_folder(
    cluster: Cluster, config: RunConfig, step: int, owes_validation: bool
) -> tuple[RunConfig, RunFolder]:
    path = config.out or cluster.from_first(lambda: RunFolder.new_path(config.model_name))
    config, folder = in_folder(config, path), RunFolder(path)

    def take() -> None:
        _check_folder(config, step)  # Another job may have run there while this one started.
        folder.open(config, step, owes_validation)

    cluster.barrier()
    cluster.from_first(take)
    return config, folder


def _write_profile(cluster: Cluster, loader: Loader, path: Path, started: float) -> None:
    """Every rank's and loader's timeline in one file, in Chrome's trace format."""
    cluster.watchdog.at("writing the profile")
    spans = timeline.end()
    for number, theirs in enumerate(loader.call_each(timeline.end)):
        spans += [span._replace(thread=f"loader {number}") for span in theirs]
    # Hosts' clocks differ, so each is set by the moment that all leave a barrier.
    cluster.barrier()
    now = time.perf_counter()
    origin = now - cluster.broadcast(now - started)
    events = timeline.chrome_events(spans, cluster.rank, cluster.hosts[cluster.rank], origin)
    own = ",".join(map(json.dumps, events))
    senders = range(cluster.size) if cluster.rank == 0 else [cluster.rank]
    texts = [cluster.hand_over(own, sender, receiver=0) for sender in senders]

    def write() -> None:
        with replacing(path) as partial:
            partial.write_text(f'{{"traceEvents": [{",".join(texts)}]}}')

    cluster.from_first(write)
    cluster.say(f"wrote {path}, which Perfetto opens")
