"""From options to a model on its data: how `train`, `compare`, `evaluate` and `predict` start."""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from bspmpi import plugins
from bspmpi.cluster.devices import claim_devices
from bspmpi.compiler.xla import keep_compiled_code
from bspmpi.errors import UsageError
from bspmpi.loaders.data import Data
from bspmpi.loaders.dataset import Dataset
from bspmpi.loaders.loader import Loader
from bspmpi.loaders.sources import open_dataset
from bspmpi.loaders.spec import DataSpec, Needs
from bspmpi.model import Model, build_model, find_build
from bspmpi.options import JOB, NODE, InferenceOptions, JobOptions, Options, TrainOptions
from bspmpi.storage import version1
from bspmpi.storage.checkpoint import Header
from bspmpi.training.config import code_digests, code_references
from bspmpi.training.resuming import check_code, check_same_data, has_same_validation
from bspmpi.training.step import with_label_smoothing

if TYPE_CHECKING:
    from bspmpi.cluster.ranks import Cluster


def check_launch(
    cluster: "Cluster", kind: type[Options], config_file: Any, given: Mapping[str, Any]
) -> None:
    """This comes before anything else: ranks with other options would not make the same calls."""
    from bspmpi.cluster.ranks import require_same, require_same_environment  # `predict` has no MPI.

    if cluster.size == 1:
        return
    require_same_environment(cluster)
    facts, paths = {"--config": "given"} if config_file else {}, {}
    for name, value in given.items():
        scope = kind.declared()[name].scope
        if scope is JOB:
            facts[kind.label(name)] = _as_text(value)
        elif scope is NODE:
            facts[kind.label(name)], paths[kind.label(name)] = "given", value.absolute()
    require_same(cluster, facts, "Start them all with the same options.")
    require_same(cluster, paths, "Start them all with the same data.", cluster.node)


def start_devices(cluster: "Cluster", exchanges: Iterable[str] = ()) -> None:
    """It must come before JAX computes anything, and so before any of the user's code."""
    from bspmpi.exchanger.strategy import connect_early

    claim_devices(cluster)
    keep_compiled_code(cluster.node.rank == 0)
    connect_early(cluster, exchanges)


@contextmanager
def start_loader(cluster: "Cluster", processes: int | None) -> Iterator[Loader]:
    watchdog, processes = cluster.watchdog, processes or claim_devices(cluster).loaders
    with closing(Loader(f"rank {cluster.rank}", processes, watchdog.waiting_for_loader)) as loader:
        watchdog.look_for_death = loader.death
        try:
            yield loader
        finally:
            watchdog.look_for_death = None


def model_on_data(
    cluster: "Cluster", loader: Loader, options: TrainOptions, earlier: Header | None = None
) -> tuple[Model, Data]:
    """Builds the model, and works out what its data means, unless `earlier` has that already."""
    from bspmpi.cluster.ranks import require_same

    if options.model is None:
        raise UsageError("name a MODEL: resnet50, say, or path/to/file.py. See --help.")
    cluster.watchdog.at("importing the model")
    find_build(options.model)  # Meanwhile the loader starts.
    cluster.watchdog.at("opening the data and building the model")
    opening = functools.partial(loader.call, open_dataset, options.data, options.val_data)
    dataset = cluster.from_first(opening, cluster.node)
    # Each rank reads on for itself, since a model may ask about the data on one rank alone.
    new_data = functools.partial(Data, lambda: dataset, options, loader.call, keeps_64_bits())
    data = earlier and _data_as_before(cluster, new_data(earlier.data), options, earlier)
    if data:
        model = _build_again(options, data)
    else:
        data = new_data()
        model = build_model(options.model, options.set, data.info)
        data.resolve(needs_of(model))

    require_same(cluster, _file_facts(options, data.spec), "Give every host the same files.")
    if not (earlier and has_same_validation(earlier.data, data.spec)):
        cluster.from_first(data.check_held_out)
    data.spec = cluster.broadcast(data.spec)  # Hosts of different kinds may round differently.
    return with_label_smoothing(model, options), data


def trained_options(
    header: Header, given: InferenceOptions, reads_data: bool, say: Callable[[str], None]
) -> TrainOptions:
    """A saved run's options, once the code that they name has been found safe to run."""
    saved = header.config.stated()
    if given.transform and "transform" not in saved:
        raise UsageError("the run had no transform, so leave out --transform.")
    named = {name: getattr(given, name) for name in ("model", "transform") if name in given.given}
    options = TrainOptions.of(saved | named | {"label_smoothing": None})
    if not options.model:
        raise UsageError(
            "the run was trained on a function given to fit. Say where its code is, with "
            "--model file.py:function."
        )
    names = ["model", "transform", "data", "val_data"] if reads_data else ["model", "transform"]
    values = {name: getattr(options, name) for name in names}
    check_code(header.config.code, values, named, given.trust_code, say)
    return options


def trained_model(
    options: TrainOptions, spec: DataSpec, loader: Loader, dataset: Dataset | None = None
) -> tuple[Model, Data]:
    """Without `dataset`, the run's data is opened only if the model asks something new of it."""

    def open_own_data() -> Dataset:
        if dataset:
            return dataset
        if code_references({"data": options.data, "val_data": options.val_data}):
            raise UsageError(
                "the model asks something of the data that it did not ask in training."
            )
        return loader.call(open_dataset, options.data, options.val_data)

    data = Data(open_own_data, options, loader.call, keeps_64_bits(), spec)
    return with_label_smoothing(_build_again(options, data), options), data


def needs_of(model: Model) -> Needs:
    inputs = None if model.inputs is None else tuple(model.inputs)
    return Needs(model.images, model.labels, inputs, model.standardise, model.recipe.augment)


def keeps_64_bits() -> bool:
    return bool(jax.config.values["jax_enable_x64"])


def _data_as_before(
    cluster: "Cluster", data: Data, options: TrainOptions, earlier: Header
) -> Data | None:
    """None if a run is being repeated on data that has since changed."""
    try:
        if earlier.version == 1:
            data.spec = version1.with_augmentation(data, earlier.config)
        data.resolve(earlier.data.needs)
        check_same_data(earlier, data.spec)
    except UsageError:
        if options.resume:
            raise
        cluster.say("note: the data has changed since that run, so it is worked out afresh.")
        return None
    return data


def _build_again(options: JobOptions, data: Data) -> Model:
    model, needs = build_model(options.model, options.set, data.info), data.spec.needs
    if (model.images, bool(model.labels)) != (needs.images, bool(needs.labels)):
        raise UsageError(
            f"the run is of another model than {options.model_name}, which asks for other batches."
        )
    return model


def _file_facts(options: TrainOptions, spec: DataSpec) -> dict[str, str]:
    facts = {"the classes' checksum": f"{zlib.crc32(repr(spec.labels).encode()):08x}"}
    for name, split in spec.splits.items():
        title = "training" if name == "train" else "validation"
        facts[f"the number of {title} samples"] = str(split.samples)
        for array, checksum in split.spot_checks.items():
            facts[f"the checksum of the {title} {array}"] = checksum + split.checksums.get(
                array, ""
            )
    facts["a sample"] = spec.summary()
    for name, digest in code_digests(options.stated()).items():
        facts[f"the checksum of the {name}'s file"] = digest[:8]
    return facts


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return Path(value).name if plugins.names_a_file(value) else value
    if isinstance(value, dict):
        return " ".join(f"{name}={_as_text(item)}" for name, item in sorted(value.items()))
    return str(value) if isinstance(value, int | float | tuple | list) else "a Python object"
