"""A model with its data and its loader: what training and comparing both start from."""

import jax

from bspmpi.building import Builder
from bspmpi.cluster.ranks import Cluster
from bspmpi.errors import UsageError
from bspmpi.loaders.dataset import Dataset
from bspmpi.loaders.info import DataInfo, Reading
from bspmpi.loaders.loader import Loader
from bspmpi.loaders.plans import refuse_image_options
from bspmpi.loaders.sampler import Sampler
from bspmpi.loaders.sources import open_data
from bspmpi.loaders.views import View
from bspmpi.loaders.worker import Batches
from bspmpi.model import Model
from bspmpi.options import DataOptions, JobOptions
from bspmpi.text import counted
from bspmpi.training.adapting import adapted
from bspmpi.training.alike import check_files


class Job:
    def __init__(self, cluster: Cluster, options: JobOptions, resumes: bool = False) -> None:
        self.cluster, self.options, watchdog = cluster, options, cluster.watchdog
        self.name, self.seed = options.model_name, options.seed
        self.loader = Loader(f"rank {cluster.rank}", options.loaders, watchdog.waiting_for_loader)
        watchdog.look_for_death = self.loader.death
        try:
            self._build(options)
            self._open_streams(options, resumes)
        except BaseException:
            self.close()
            raise

    def _build(self, options: JobOptions) -> None:
        cluster, call = self.cluster, self.loader.call
        cluster.watchdog.at("importing the model")
        self.builder = Builder(options.model, options.set)
        cluster.watchdog.at("opening the data and building the model")
        self.data: Dataset = cluster.from_first(
            lambda: call(open_data, options.data, options.val_data), cluster.node
        )
        # Each rank reads on for itself, since a model may ask about the data on one rank alone.
        wide = bool(jax.config.values["jax_enable_x64"])
        reading = Reading(self.data, options.only(DataOptions), call, wide)
        self.info = DataInfo(reading.answer)
        model = self.builder(self.info)
        if model.images:
            self.plan = reading.images if model.classifier else reading.unlabelled_images
            asked = options.augment or options.crop or options.flip
            if not (model.recipe.augment or asked):
                self.plan = self.plan.without_augmentation()
        elif classifier := model.classifier:
            refuse_image_options(options)
            self.plan = reading.classified(classifier.inputs, classifier.labels)
        else:
            refuse_image_options(options)
            if reading.keep_labels_as_stored():
                self.info = DataInfo(reading.answer)
                model = self.builder(self.info)
            self.plan = reading.plain
        self.model = adapted(model, options.precision, options.label_smoothing)
        self.content: dict[str, str] = {}
        for view in self.plan.views.values():
            self.content |= call(View.fingerprint, view)
        check_files(cluster, options, self.plan, self.content)
        self.default_epochs = model.recipe.demo_epochs if self.data.demo else model.recipe.epochs

    def built_for(self, classes: int) -> Model:
        """The model as it would be for another count of classes."""
        names = tuple(map(str, range(classes)))
        return self.builder(DataInfo(self.info.ask, {"classes": classes, "class_names": names}))

    def _open_streams(self, options: JobOptions, resumes: bool) -> None:
        rank, ranks, views = self.cluster.rank, self.cluster.size, self.plan.views
        train, pieces = views["train"], options.accumulate
        given, default = options.batch_size, self.model.recipe.batch_size
        if resumes and given and given >= ranks:  # A run keeps its batch, padded if need be.
            self.batch_size = given
        else:
            self.batch_size = _fitting_batch(given, default, ranks, train.count, pieces)
        own = (self.seed, rank, ranks)
        self.sampler = Sampler(train.count, self.batch_size, *own, True, train.blocks(), pieces)
        self.batches = self.loader.stream(Batches(train, self.sampler))
        held_out = views["val"].count if "val" in views else 0
        self.val_sampler = Sampler(held_out, self.sampler.local_size // pieces * ranks, *own, False)
        self.val_batches = None
        if "val" in views:
            self.val_batches = self.loader.stream(Batches(views["val"], self.val_sampler))

    def close(self) -> None:
        self.cluster.watchdog.look_for_death = None
        self.loader.close()


def _fitting_batch(given: int | None, default: int, ranks: int, samples: int, pieces: int) -> int:
    unit = ranks * pieces
    among = counted(ranks, "rank") + f", in {pieces} pieces each (--accumulate)" * (pieces > 1)
    if samples < unit:
        raise UsageError(f"{counted(samples, 'training sample')} cannot feed {among}.")
    largest = samples - samples % unit
    if given is None:
        return min(max(round(default / unit), 1) * unit, largest)
    if given > samples:
        raise UsageError(
            f"--batch-size {given} is more than the {samples} training samples. "
            f"Pass --batch-size {largest} or less."
        )
    if rest := given % unit:
        nearest = [n for n in (given - rest, given - rest + unit) if 0 < n <= samples]
        raise UsageError(
            f"--batch-size {given} is the global batch, and does not divide among {among}. "
            f"Pass {' or '.join(map(str, nearest))}."
        )
    return given
