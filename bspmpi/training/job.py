"""A model with its data and its loader: what training and comparing both start from."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from bspmpi import plugins
from bspmpi.cluster.world import Cluster
from bspmpi.errors import UsageError, did_you_mean
from bspmpi.loaders import demo
from bspmpi.loaders.batches import Batches
from bspmpi.loaders.dataset import DataInfo, Dataset, open_native, sample_count
from bspmpi.loaders.images import Crop
from bspmpi.loaders.loader import Loader
from bspmpi.loaders.sampler import Sampler
from bspmpi.model import Model
from bspmpi.models import ZOO
from bspmpi.options import JobOptions
from bspmpi.units import counted


class Job:
    def __init__(self, cluster: Cluster, options: JobOptions) -> None:
        self.cluster = cluster
        self.name, self.seed = options.model_name, options.seed
        build = _find_builder(options.model)
        self.data = _open_data(cluster, options)
        self.info = DataInfo(self.data, options.classes, options.image_size)
        self.model = build(self.info)
        if not isinstance(self.model, Model):
            raise UsageError(
                f"{options.model} gave a {type(self.model).__name__}, not a bspmpi.Model. "
                "Wrap a Flax module in bspmpi.classifier."
            )

        self.default_epochs = self.data.epochs or self.model.recipe.epochs
        self.crop = None
        if self.model.logits:
            self.crop = Crop.fitting(self.data, options.image_size, options.augment)
        elif options.image_size:
            raise UsageError(
                "--image-size would have no effect: only a bspmpi.classifier's images are "
                "cropped. Leave it out."
            )
        self.batch_size = _batch_size(
            options.batch_size, self.model.recipe.batch_size, cluster.size, self.info.train_samples
        )

        self.sampler = Sampler(
            self.info.train_samples, self.batch_size, self.seed, cluster.rank, cluster.size, True
        )
        self.val_sampler = dataclasses.replace(
            self.sampler, samples=sample_count(self.data.val), train=False
        )
        wide = bool(jax.config.values["jax_enable_x64"])
        sources = [Batches(self.data.train, self.sampler, self.crop, wide)]
        if self.data.val:
            centred = self.crop and self.crop.centred()
            sources.append(Batches(self.data.val, self.val_sampler, centred, wide))
        self.loader = Loader(sources, f"rank {cluster.rank}", cluster.watchdog.waiting_for)
        self.batches = self.loader.streams[0]
        self.val_batches = self.loader.streams[1] if self.data.val else None

    def close(self) -> None:
        self.loader.close()


def _find_builder(model: Any) -> Callable[[DataInfo], Any]:
    build = model
    if isinstance(model, str):
        if model not in ZOO and ":" not in model and not plugins.names_a_file(model):
            raise UsageError(
                f"unknown model {model!r}.{did_you_mean(model, ZOO)} The zoo has: "
                f"{', '.join(ZOO)}. Give your own as path/to/file.py or package.module:function."
            )
        build = plugins.load(ZOO.get(model, model), default_name="build")
    if isinstance(build, Model):
        return lambda _: build
    if not callable(build):
        raise UsageError(f"{model} is not a function from bspmpi.DataInfo to a bspmpi.Model.")
    return build  # type: ignore[no-any-return]


def _open_data(cluster: Cluster, options: JobOptions) -> Dataset:
    if options.data:
        return open_native(options.data, options.val_data)
    return demo.open_demo(cluster.from_first(demo.demo_file, cluster.node), options.val_data)


def _batch_size(given: int | None, default: int, ranks: int, samples: int) -> int:
    if samples < ranks:
        raise UsageError(f"{counted(samples, 'training sample')} cannot feed {ranks} ranks.")
    largest = samples - samples % ranks
    if given is None:
        return min(max(round(default / ranks), 1) * ranks, largest)
    if given > samples:
        raise UsageError(
            f"--batch-size {given} is more than the {samples} training samples. "
            f"Pass --batch-size {largest} or less."
        )
    if rest := given % ranks:
        nearest = [n for n in (given - rest, given - rest + ranks) if 0 < n <= samples]
        raise UsageError(
            f"--batch-size {given} is the global batch, and does not divide among {ranks} ranks. "
            f"Pass {' or '.join(map(str, nearest))}."
        )
    return given
