"""One training run, from its options to its last checkpoint."""

import dataclasses
import gc
import shlex
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from bspmpi import timeline
from bspmpi.cluster.devices import claim_devices
from bspmpi.cluster.ranks import Cluster
from bspmpi.cluster.signals import Stop
from bspmpi.compiler.xla import keep_compiled_code
from bspmpi.errors import UsageError
from bspmpi.exchanger.rules import LocalRule
from bspmpi.exchanger.strategy import Strategy, connect_early, parse_exchange
from bspmpi.options import TrainOptions
from bspmpi.storage import checkpoint, records
from bspmpi.storage.checkpoint import Header
from bspmpi.storage.run_folder import RunFolder
from bspmpi.text import counted, duration, parse_duration
from bspmpi.training import banner, saving
from bspmpi.training.identity import header_of
from bspmpi.training.job import Job
from bspmpi.training.loop import Loop
from bspmpi.training.monitor import Monitor
from bspmpi.training.observers import Observers
from bspmpi.training.profiling import write_profile
from bspmpi.training.recorder import Recorder
from bspmpi.training.results import Callback, Result
from bspmpi.training.resuming import check_same_run, settle_options
from bspmpi.training.schedule import Optimization
from bspmpi.training.starting import initial_state, pretrained_state
from bspmpi.training.state import TrainState
from bspmpi.training.step import Stepper, Supersteps
from bspmpi.training.time_split import TimeSplit
from bspmpi.trees import bits_as_keys


def run(
    cluster: Cluster,
    config: str | Path | None,
    given: Mapping[str, Any],
    callbacks: Sequence[Callback],
    stop: Stop,
) -> Result:
    cluster.watchdog.at("start-up", 0)
    options, saved = settle_options(cluster, config, given)
    cluster.watchdog.stall_timeout = options.stall_timeout
    stop.limit = parse_duration(options.time_limit) if options.time_limit else stop.limit
    (timeline.begin if options.profile else timeline.end)()
    if options.tensorboard:
        cluster.from_first(records.require_tensorboard)
    claim_devices(cluster)
    keep_compiled_code(cluster.node.rank == 0)
    connect_early(cluster, [options.exchange])
    wanted = parse_exchange(options.exchange, options.sync_every)
    if options.sync_every and not isinstance(wanted.rule, LocalRule):
        raise UsageError(
            f"--sync-every would have no effect: {wanted.rule_name} exchanges at every step. "
            "Leave it out, or use --exchange avg."
        )
    strategy = wanted.open(cluster)
    with closing(Job(cluster, options, resumes=bool(saved))) as job:
        return Run(job, options, strategy, saved).train(stop, callbacks)


class Run:
    def __init__(
        self, job: Job, options: TrainOptions, strategy: Strategy, saved: Header | None
    ) -> None:
        self._job, self._cluster, self._strategy = job, job.cluster, strategy
        self._options, self._saved = options, saved
        self._steps = options.steps or (options.epochs or job.default_epochs) * job.sampler.batches
        self._optimization = Optimization(job, options, self._steps)
        self._header = header_of(job, options, strategy, self._optimization.resolved, saved)
        self._facts: dict[str, str] = {}
        self._owes_validation = False
        if saved:
            check_same_run(saved, self._header, options, self._steps)
            progress, ends = saved.progress, saved.step == self._steps
            unvalidated = bool(job.val_batches) and not progress.get("validated", True)
            self._owes_validation = progress.get("owes_validation", False) or (ends and unvalidated)

    def train(self, stop: Stop, callbacks: Sequence[Callback]) -> Result:
        job, cluster, options, header = self._job, self._cluster, self._options, self._header
        strategy, transport = self._strategy, self._strategy.transport
        if options.profile:
            job.loader.call_each(timeline.begin)
        job.batches.start(range(header.step, self._steps + 1))
        steps = Supersteps(job, self._optimization.optimizers, strategy.rule)
        cluster.watchdog.at("the model's init")
        state = self._first_state(steps)
        cluster.watchdog.at("tracing and compiling")
        stepper = Stepper(steps, transport, state, job.batches.peek())
        observers = Observers(job, strategy, state, callbacks)
        metrics = observers.validator.metric_names() if observers.validator else []
        monitor = Monitor(options, job.model, metrics, header.progress.get("best"))
        with closing(self._open_folder()) as folder:
            banner.show(job, banner.job_facts(job, state.params) | self._run_facts(folder, monitor))
            if header.step < self._steps:
                stepper.compile()
                cluster.say(f"ready after {duration(time.perf_counter() - stop.started)}")
            recorder = Recorder(
                job, self._steps, options.log_every, self._optimization.schedule,
                TimeSplit(cluster, transport.clock.splits, folder.log_times),
                folder.log, stop.started, header.progress,
            )  # fmt: skip
            header = dataclasses.replace(header, data={**header.data, "info": job.info.answers})
            with closing(saving.Saver(strategy, folder, options, header, state)) as saver:
                loop = Loop(
                    job, options, transport, stepper, observers, recorder, monitor, saver, stop,
                    transport.place(state), header.step, self._steps,
                )  # fmt: skip
                del state  # The first step uses it up.
                gc.collect()
                stop.catch(signal.SIGINT)
                loop.run(self._owes_validation)

        if options.profile:
            write_profile(job, folder.path / "profile.json", stop.started)
        final = bits_as_keys(observers.weights(loop.state))
        self._sign_off(folder, loop, time.perf_counter() - stop.started)
        outcome = loop.step, loop.finished, recorder.validation, folder.path, cluster.rank
        return Result(final.params, final.model_state, *outcome)

    def _first_state(self, steps: Supersteps) -> TrainState:
        job, cluster, options = self._job, self._cluster, self._options
        if self._saved:
            assert options.out
            path = RunFolder(options.out).checkpoint_path(self._saved.step)
            levels = cluster.from_first(lambda: checkpoint.read(path, None, "normalisation"))
            fresh = steps.completed(initial_state(job, levels))
            return saving.restore(
                cluster, path, self._saved, fresh, self._strategy.rule.own_parts()
            )
        if options.init:
            state, self._facts["weights"] = pretrained_state(job, options.init)
            return steps.completed(state)
        return steps.completed(initial_state(job))

    def _open_folder(self) -> RunFolder:
        """Last of the set-up, so that a refused job leaves nothing behind."""
        cluster = self._cluster
        out = self._options.out or cluster.from_first(lambda: RunFolder.new_path(self._job.name))
        folder = RunFolder(out)
        config = self._header.options | {
            "out": str(out.absolute()),
            "exchange": str(self._strategy),
        }
        cluster.barrier()
        if not self._options.resume:  # Another job may have run there while this one started.
            cluster.from_first(folder.refuse_if_used)
        cluster.from_first(lambda: folder.open(config, self._header.step, self._owes_validation))
        return folder

    def _run_facts(self, folder: RunFolder, monitor: Monitor) -> dict[str, str]:
        options, every = self._options, self._header.options.get("sync_every")
        extras = [
            f"; gradients clipped to a norm of {options.clip:g}" if options.clip else "",
            f"; labels smoothed by {options.label_smoothing:g}" * bool(options.label_smoothing),
            "; bfloat16 arithmetic" * (options.precision == "bf16"),
            "; batch norm over all ranks" * options.sync_bn,
        ]
        return {
            **self._facts,
            "length": f"{counted(self._steps, 'step')}, {self._job.sampler.batches:,} an epoch",
            "recipe": f"{self._optimization}{''.join(extras)}",
            **self._change_of_length(),
            "exchange": f"{self._strategy}"
            + (f", every {counted(every, 'step')}" if every else ""),
            **({"best": str(monitor)} if monitor.name else {}),
            "run": f"{folder.path}"
            + f", resumed from step {self._header.step}" * bool(self._saved),
        }

    def _change_of_length(self) -> dict[str, str]:
        if not (saved := self._saved):
            return {}
        before = saved.options.get("steps") or saved.options["epochs"] * self._job.sampler.batches
        if before == self._steps:
            return {}
        effect = "the optimizer's own rate schedule, if it has one, is not stretched"
        if schedule := self._optimization.schedule:
            old = dataclasses.replace(schedule, steps=before).rate_of(min(saved.step + 1, before))
            effect = (
                f"the rate schedule keeps its warm-up and is fitted to the new length, so the rate "
                f"goes on at {schedule.rate_of(saved.step + 1):.4g}, not {old:.4g}"
            )
        return {"note": f"the run was {counted(before, 'step')} long; {effect}"}

    def _sign_off(self, folder: RunFolder, loop: Loop, seconds: float) -> None:
        say, path = self._cluster.say, folder.checkpoint_path(loop.step)
        if not loop.finished:
            how = "Call fit again with resume=True and the same out."
            if "model" in self._header.options:
                command = f"python -m bspmpi.train --resume --out {shlex.quote(str(folder.path))}"
                how = f"To go on: mpirun -n {self._cluster.size} {command}"
            return say(f"stopped at step {loop.step}, and saved {path}. {how}")
        if loop.monitor.reached(loop.recorder.validation):
            say(f"reached --stop-at {self._options.stop_at:g} at step {loop.step}")
        if (best := loop.monitor.best) and best["step"] != loop.step:
            its_path = folder.checkpoint_path(best["step"])
            say(f"best {best['metric']} {best['value']:#.4g}: {its_path}")
        return say(f"done in {duration(seconds)}: {path}")
