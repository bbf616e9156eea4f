"""One training run, from its options to its last checkpoint."""

import dataclasses
import shlex
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from bspmpi import plugins
from bspmpi.cluster.compiling import keep_compiled_code
from bspmpi.cluster.devices import claim_devices
from bspmpi.cluster.world import Cluster
from bspmpi.errors import UsageError
from bspmpi.exchanger import spec
from bspmpi.exchanger.rules.base import LocalRule
from bspmpi.keys import bits_as_keys
from bspmpi.options import TrainOptions
from bspmpi.training import banner, saving
from bspmpi.training.checkpoint import Header
from bspmpi.training.fit import Result
from bspmpi.training.job import Job
from bspmpi.training.loop import Loop
from bspmpi.training.recorder import Recorder
from bspmpi.training.resuming import check_same_run, settle_options
from bspmpi.training.run_folder import RunFolder
from bspmpi.training.schedule import optimizer_for
from bspmpi.training.signals import stop_requests
from bspmpi.training.state import TrainState, initial_state
from bspmpi.training.step import Stepper, Supersteps
from bspmpi.training.validation import Validator, check_classifier
from bspmpi.units import counted, duration


def run(cluster: Cluster, config: str | Path | None, given: Mapping[str, Any]) -> Result:
    started = time.monotonic()
    options, saved = settle_options(cluster, config, given)
    cluster.watchdog.stall_timeout = options.stall_timeout
    claim_devices(cluster)
    keep_compiled_code(cluster)
    spec.connect_early(cluster, [options.exchange])
    wanted = spec.parse(options.exchange, options.sync_every)
    if options.sync_every and not isinstance(wanted.rule, LocalRule):
        raise UsageError(
            f"--sync-every would have no effect: {wanted.rule_name} exchanges at every step. "
            "Leave it out, or use --exchange avg."
        )
    strategy = wanted.open(cluster)
    with closing(Job(cluster, options)) as job:
        return Run(job, options, strategy, saved).train(started)


class Run:
    def __init__(
        self, job: Job, options: TrainOptions, strategy: spec.Strategy, saved: Header | None
    ) -> None:
        self._job, self._cluster, self._strategy, self._saved = job, job.cluster, strategy, saved
        epochs = options.epochs or job.default_epochs
        self._steps = options.steps or epochs * job.sampler.batches
        self._optimizer, self._schedule = optimizer_for(job, options, self._steps)
        rule, schedule, crop = strategy.rule, self._schedule, job.plan.views["train"].crop
        self._may_exist = options.resume
        self._options = dataclasses.replace(
            options,
            model=plugins.absolute(options.model) if isinstance(options.model, str) else None,
            exchange=",".join(plugins.absolute(x.strip()) for x in options.exchange.split(",")),
            epochs=None if options.steps else epochs,
            batch_size=job.batch_size,
            image_size=crop.size[0] if crop and len(set(crop.size)) == 1 else None,
            lr=schedule.peak if schedule else None,
            warmup_steps=schedule.warmup_steps if schedule else None,
            classes=len(job.plan.class_names) or options.classes,
            transform=options.transform and plugins.absolute(options.transform),
            sync_every=rule.sync_every if isinstance(rule, LocalRule) else None,
            resume=False,
        )
        self._first_step = saved.step if saved else 0
        if saved:
            check_same_run(saved, self._header(saved.step, {}), self._steps)

    def train(self, started: float) -> Result:
        job, cluster, transport = self._job, self._cluster, self._strategy.transport
        job.batches.start(range(self._first_step, self._steps + 1))
        steps = Supersteps(job, self._optimizer, self._strategy.rule)
        state = self._restored(steps.completed(initial_state(job)))
        check_classifier(job, state)
        stepper = Stepper(steps, transport, state, job.batches.peek())
        validator = Validator(job, self._strategy, state)
        self._excused = saving.not_finite(state)
        facts = banner.job_facts(job, state.params)
        state = transport.place(state)
        with closing(self._open_folder()) as folder:
            banner.show(job, facts | self._run_facts(folder))
            if self._first_step < self._steps:
                stepper.compile()
                cluster.say(f"ready after {duration(time.monotonic() - started)}")
            recorder = Recorder(
                job,
                self._steps,
                self._options.log_every,
                self._schedule,
                transport.clock is not None,
                folder.log if cluster.rank == 0 else lambda _: None,
                started,
                self._saved.progress if self._saved else {},
            )

            def save(step: int, state: TrainState) -> None:
                header = self._header(step, recorder.progress())
                self._save(folder, header, state, validator.consensus(state))

            loop = Loop(
                job, self._options, transport, stepper, validator, recorder, save, state,
                self._first_step, self._steps,
            )  # fmt: skip
            del state  # The first step uses it up.
            with stop_requests() as signals:
                loop.run(signals)

        final = bits_as_keys(transport.local(validator.consensus(loop.state)))
        finished = loop.step == self._steps
        self._sign_off(folder, loop.step, time.monotonic() - started)
        return Result(
            final.params, final.model_state, loop.step, finished, recorder.validation, folder.path
        )

    def _restored(self, state: TrainState) -> TrainState:
        if not self._saved:
            return state
        assert self._options.out
        path = RunFolder(self._options.out).checkpoint_path(self._saved.step)
        return saving.restore(
            self._cluster, path, self._saved, state, self._strategy.rule.own_parts()
        )

    def _open_folder(self) -> RunFolder:
        """Last of the set-up, so that a refused job leaves nothing behind."""
        out = self._options.out or self._cluster.from_first(
            lambda: RunFolder.new_path(self._job.name)
        )
        folder = RunFolder(out)
        config = dataclasses.replace(self._options, out=out, exchange=str(self._strategy)).plain()
        self._cluster.barrier()
        if not self._may_exist:  # Another job may have run there while this one started.
            self._cluster.from_first(folder.refuse_if_used)
        self._cluster.from_first(lambda: folder.open(config, self._first_step))
        return folder

    def _header(self, step: int, progress: dict[str, Any]) -> Header:
        plan = self._job.plan
        train = plan.views["train"]
        identity = {
            "the rule": Path(self._strategy.rule_name).name,
            "the transform": Path(self._options.transform or "none").name,
            "the number of training samples": train.count,
            **{f"the shape of {name}": list(shape) for name, (shape, _) in train.fields.items()},
        }
        classifier = None
        if train.crop:
            size, fraction = train.crop.size, train.crop.fraction
            classifier = {"class_names": plan.class_names, "size": size, "centre_crop": fraction}
        return Header(
            step, self._cluster.size, self._options.plain(), identity, classifier, progress
        )

    def _save(
        self, folder: RunFolder, header: Header, state: TrainState, consensus: TrainState
    ) -> None:
        cluster, fetch = self._cluster, self._strategy.transport.fetch
        path, own_parts = folder.checkpoint_path(header.step), self._strategy.rule.own_parts()
        if cluster.rank == 0:
            folder.flush()
        saving.save(cluster, path, header, fetch(state), fetch(consensus), own_parts, self._excused)
        cluster.from_first(lambda: folder.prune(header.step, self._options.keep))

    def _run_facts(self, folder: RunFolder) -> dict[str, str]:
        schedule, every = self._schedule, self._options.sync_every
        rate = "the optimizer's own rate"
        if schedule:
            warmup = counted(schedule.warmup_steps, "step")
            rate = f"rate {schedule.peak:.4g} after {warmup} of warm-up, then cosine decay"
        resumed = f", resumed from step {self._first_step}" if self._saved else ""
        length = f"{counted(self._steps, 'step')}, {self._job.sampler.batches:,} an epoch"
        return {
            "length": f"{length}; {rate}",
            "exchange": f"{self._strategy}"
            + (f", every {counted(every, 'step')}" if every else ""),
            "run": f"{folder.path}{resumed}",
        }

    def _sign_off(self, folder: RunFolder, step: int, seconds: float) -> None:
        path = folder.checkpoint_path(step)
        if step == self._steps:
            self._cluster.say(f"done in {duration(seconds)}: {path}")
            return
        how = "Call fit again with resume=True and the same out."
        if self._options.model:
            command = f"python -m bspmpi.train --resume --out {shlex.quote(str(folder.path))}"
            how = f"To go on: mpirun -n {self._cluster.size} {command}"
        self._cluster.say(f"stopped at step {step}, and saved {path}. {how}")
