"""`predict`: a classifier's likeliest classes for each sample, in one process with no MPI."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from bspmpi.cluster.devices import start_lone_device
from bspmpi.compiler.rewriting import Target, for_target
from bspmpi.compiler.xla import keep_compiled_code, tuned_options
from bspmpi.errors import UsageError
from bspmpi.files import check_output, write_json
from bspmpi.loaders.data import Data
from bspmpi.loaders.loader import Loader
from bspmpi.loaders.sampler import Sampler
from bspmpi.loaders.sources import chosen_split, open_source
from bspmpi.loaders.sources.image_folders import is_data_set, open_image_files
from bspmpi.loaders.views import View
from bspmpi.model import Batch
from bspmpi.options import PredictOptions
from bspmpi.storage.weights import load
from bspmpi.text import as_cell
from bspmpi.training import startup
from bspmpi.training.evaluation import predictions
from bspmpi.training.state import TrainState, trained_state


class Input(NamedTuple):
    view: View
    names: Sequence[str] | str  # of each file, or of the one that holds them all

    def name_of(self, index: int) -> str:
        return f"{self.names}[{index}]" if isinstance(self.names, str) else self.names[index]


def predict(options: PredictOptions) -> None:
    if not (options.run and options.files):
        raise UsageError("name a RUN, and then the FILES to classify. See --help.")
    paths = [Path(name).expanduser() for name in options.files]
    if options.json:
        check_output(options.json, "JSON results", paths)
    devices = start_lone_device()
    trained = load(options.run, best=options.best)
    config, class_names = trained.header.config, trained.class_names
    say = functools.partial(print, file=sys.stderr)
    saved = startup.trained_options(trained.header, options, False, say)
    keep_compiled_code(True)
    results = []
    with closing(Loader("predict", options.loaders or devices.loaders)) as loader:
        model, data = startup.trained_model(saved, trained.header.data, loader)
        if not (class_names and model.predict):
            raise UsageError(
                f"{trained.path} is not a classifier's. For other models, take the weights with "
                "bspmpi.load."
            )
        inputs = list(_inputs(loader, data, paths, options))  # All are checked before any is used.
        say(f"weights: {trained.path}")

        @functools.partial(jax.jit, compiler_options=tuned_options(jax.default_backend()))
        @functools.partial(for_target, target=Target.of(saved, jax.default_backend()))
        def likeliest(state: TrainState, batch: Batch) -> Any:
            # A network may have more outputs than the data has classes.
            known = predictions(model, state, batch)["probabilities"][:, : len(class_names)]
            known /= known.sum(-1, keepdims=True)
            return jax.lax.top_k(known, min(options.top, len(class_names)))

        state = None
        for given in inputs:
            count = given.view.count
            batch_size = min(options.batch_size or config.micro_batch_size, count)
            sampler = Sampler(count, batch_size, config.seed, 0, 1, train=False)
            batches = loader.stream(given.view, sampler)
            batches.start(range(sampler.batches))
            if state is None:
                state = trained_state(model, trained.weights, batches.peek(), str(trained.path))
                state = jax.device_put(state)
            for counter in range(sampler.batches):
                shares, classes = jax.device_get(likeliest(state, batches.take()))
                batches.release()
                for row in np.flatnonzero(sampler.real(counter)).tolist():
                    name = given.name_of(counter * batch_size + row)
                    if not np.isfinite(shares[row]).all():
                        raise UsageError(f"{name} gives NaN. Check it for missing values.")
                    names = [class_names[k] for k in classes[row]]
                    top = list(zip(names, shares[row].tolist(), strict=True))
                    print(
                        as_cell(name), *(f"{as_cell(x)} {share:.4f}" for x, share in top), sep="\t"
                    )
                    if options.json:
                        entries = [{"class": x, "probability": share} for x, share in top]
                        results.append({"image": name, "top": entries})
            batches.close()
    sys.stdout.flush()
    if options.json:
        write_json(options.json, results)


def _inputs(
    loader: Loader, data: Data, paths: list[Path], given: PredictOptions
) -> Iterator[Input]:
    images = data.spec.images if data.spec.needs.images else None
    options = dataclasses.replace(data.options, images=None, labels=None, layout=None)
    for are_data_sets, group in itertools.groupby(paths, is_data_set):
        if are_data_sets:
            for path in group:
                dataset = loader.call(open_source, path, given.split == "test")
                split = chosen_split(dataset, given.split, given.images)
                named = dataclasses.replace(options, images=given.images, layout=given.layout)
                title = f"{path}/{split}" if len(dataset.splits) > 1 else str(path)
                yield Input(data.view_of(dataset, split, named, labelled=False), title)
        elif images:
            dataset, files = loader.call(open_image_files, list(group), images)
            yield Input(data.view_of(dataset, "train", options, labelled=False), files)
        else:
            arrays = ", ".join(data.spec.needs.inputs or data.spec.arrays)
            raise UsageError(f"the model takes {arrays}, from HDF5, and no image files.")
