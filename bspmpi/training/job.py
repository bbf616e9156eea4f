"""A model with its data and its loader: what training and comparing both start from."""

from collections.abc import Callable
from typing import Any

import jax

from bspmpi import plugins
from bspmpi.cluster.world import Cluster
from bspmpi.errors import UsageError, did_you_mean
from bspmpi.loaders.batches import Batches
from bspmpi.loaders.dataset import Dataset
from bspmpi.loaders.info import DataInfo, Reading
from bspmpi.loaders.loader import Loader
from bspmpi.loaders.plans import refuse_image_options
from bspmpi.loaders.sampler import Sampler
from bspmpi.loaders.sources import open_data
from bspmpi.model import Model
from bspmpi.models import ZOO
from bspmpi.options import DataOptions, JobOptions
from bspmpi.units import counted


class Job:
    def __init__(self, cluster: Cluster, options: JobOptions) -> None:
        self.cluster = cluster
        self.name, self.seed = options.model_name, options.seed
        self.loader = Loader(f"rank {cluster.rank}", options.loaders, cluster.watchdog.waiting_for)
        try:
            self._build(options)
            self._open_streams(options)
        except BaseException:
            self.close()
            raise

    def _build(self, options: JobOptions) -> None:
        build, cluster = _find_builder(options.model), self.cluster

        def once_a_node(function: Callable[..., Any], *arguments: Any) -> Any:
            return cluster.from_first(lambda: self.loader.call(function, *arguments), cluster.node)

        self.data: Dataset = once_a_node(open_data, options.data, options.val_data)
        wide = bool(jax.config.values["jax_enable_x64"])
        reading = Reading(self.data, options.only(DataOptions), once_a_node, wide)
        info = DataInfo(reading)
        self.model = build(info)
        if not isinstance(self.model, Model):
            raise UsageError(
                f"{options.model} gave a {type(self.model).__name__}, not a bspmpi.Model. "
                "Wrap a Flax module in bspmpi.classifier."
            )
        if not self.model.logits:
            refuse_image_options(options)
            if info.keep_labels_as_stored():
                self.model = build(info)
        self.plan = reading.images if self.model.logits else reading.plain
        # What a model asks from now on, in `init` say, it may ask while other ranks wait.
        reading.call = self.loader.call
        self.default_epochs = self.data.epochs or self.model.recipe.epochs

    def _open_streams(self, options: JobOptions) -> None:
        rank, ranks, views = self.cluster.rank, self.cluster.size, self.plan.views
        train, default = views["train"], self.model.recipe.batch_size
        self.batch_size = _batch_size(options.batch_size, default, ranks, train.count)
        shared = (self.batch_size, self.seed, rank, ranks)
        self.sampler = Sampler(train.count, *shared, train=True, blocks=train.blocks())
        self.batches = self.loader.stream(Batches(train, self.sampler))
        self.val_sampler = Sampler(views["val"].count if "val" in views else 0, *shared, False)
        self.val_batches = None
        if "val" in views:
            self.val_batches = self.loader.stream(Batches(views["val"], self.val_sampler))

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
