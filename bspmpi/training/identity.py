"""What a run says of itself in its config file and in each checkpoint."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bspmpi import plugins
from bspmpi.exchanger.rules import LocalRule
from bspmpi.exchanger.strategy import Strategy
from bspmpi.options import TrainOptions
from bspmpi.storage.checkpoint import Header
from bspmpi.storage.weights import absolute_source
from bspmpi.training.job import Job


def header_of(
    job: Job,
    options: TrainOptions,
    strategy: Strategy,
    optimization: Mapping[str, Any],
    saved: Header | None,
) -> Header:
    """As the run begins, or goes on."""
    plan, rule, train = job.plan, strategy.rule, job.plan.views["train"]
    crop = train.crop
    resolved = dataclasses.replace(
        options,
        **optimization,
        model=plugins.absolute(options.model) if isinstance(options.model, str) else None,
        set=job.builder.settings,
        init=options.init and absolute_source(options.init),
        exchange=",".join(plugins.absolute(x.strip()) for x in options.exchange.split(",")),
        epochs=None if options.steps else options.epochs or job.default_epochs,
        batch_size=job.batch_size,
        image_size=crop.size[0] if crop and len(set(crop.size)) == 1 else None,
        augment=crop.random if crop else options.augment,
        classes=len(plan.class_names) or options.classes,
        transform=options.transform and plugins.absolute(options.transform),
        sync_every=rule.sync_every if isinstance(rule, LocalRule) else None,
        resume=False,
    )
    identity = {
        "the rule": Path(strategy.rule_name).name,
        "the transform": Path(options.transform or "none").name,
        "the number of training samples": train.count,
        **{f"the shape of {name}": list(shape) for name, (shape, _) in train.fields.items()},
    }
    classifier = None
    if plan.origin:
        size, fraction = (crop.size, crop.fraction) if crop else (None, None)
        classifier = {"class_names": plan.class_names, "size": size, "centre_crop": fraction}
    data = {
        "origin": plan.origin and plan.origin._asdict(),
        "content": job.content,
        "wire_bits": strategy.transport.wire_bits,
    }
    step, progress = (saved.step, saved.progress) if saved else (0, {})
    return Header(step, job.cluster.size, resolved.plain(), identity, classifier, progress, data)
