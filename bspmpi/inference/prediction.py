"""Class names and probabilities for images, in one process."""

import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bspmpi.cluster.memory import keep_freed_memory
from bspmpi.compiler.xla import keep_compiled_code, tuned_options
from bspmpi.errors import UsageError
from bspmpi.inference.inputs import Input, gathered
from bspmpi.inference.rebuilding import Rebuilt, write_json
from bspmpi.loaders.loader import Loader
from bspmpi.loaders.sampler import Sampler
from bspmpi.loaders.worker import Batches
from bspmpi.model import Batch
from bspmpi.options import DataOptions, PredictOptions
from bspmpi.storage.weights import load
from bspmpi.text import printable
from bspmpi.training.state import VALIDATE, TrainState, key_for, prepared
from bspmpi.trees import bits_as_keys


def predict(options: PredictOptions) -> None:
    if not (options.run and options.files):
        raise UsageError("name a RUN, and then the FILES to classify. See --help.")
    trained = load(options.run, best=options.best)
    if not trained.class_names:
        raise UsageError(
            f"{trained.path} is not a classifier's. For other models, take the weights "
            "with bspmpi.load."
        )
    keep_freed_memory()
    keep_compiled_code(True)
    results = []
    with closing(Loader("predict", options.loaders)) as loader:
        rebuilt = Rebuilt(trained, options, loader)
        reading = DataOptions(images=options.images, layout=options.layout)
        paths = [Path(name).expanduser() for name in options.files]
        inputs = loader.call(gathered, paths, reading, rebuilt.preprocessing)
        print(f"weights: {trained.path}", file=sys.stderr)
        predictor = _Predictor(rebuilt, loader, options)
        for given in inputs:
            for index, classes in enumerate(predictor.of(given)):
                name = given.name_of(index)
                shown = "".join(f"\t{printable(x)} {share:.4f}" for x, share in classes)
                print(printable(name) + shown)
                if options.json:
                    top = [{"class": x, "probability": share} for x, share in classes]
                    results.append({"image": name, "top": top})
    sys.stdout.flush()
    if options.json:
        write_json(options.json, results)


class _Predictor:
    def __init__(self, rebuilt: Rebuilt, loader: Loader, options: PredictOptions) -> None:
        self._rebuilt, self._loader = rebuilt, loader
        self._batch_size = options.batch_size or rebuilt.local_batch
        self._names = rebuilt.trained.class_names
        self._top = min(options.top, len(self._names))
        self._state: TrainState | None = None
        self._likeliest = jax.jit(self._of_batch, compiler_options=tuned_options())

    def of(self, given: Input) -> Iterator[list[tuple[str, float]]]:
        count = given.view.count
        sampler = Sampler(
            count, min(self._batch_size, count), self._rebuilt.options.seed, 0, 1, False
        )
        batches = self._loader.stream(Batches(given.view, sampler))
        batches.start(range(sampler.batches))
        self._state = self._state or jax.device_put(self._rebuilt.state(batches.peek()))
        for counter in range(sampler.batches):
            shares, classes = jax.device_get(self._likeliest(self._state, batches.take()))
            batches.release()
            for row in np.flatnonzero(sampler.real(counter)):
                names = (self._names[number] for number in classes[row])
                yield list(zip(names, shares[row].tolist(), strict=True))
        batches.close()

    def _of_batch(self, state: TrainState, batch: Batch) -> Any:
        classifier = self._rebuilt.model.classifier
        if not classifier:
            raise UsageError("the model is no bspmpi.classifier, so it has no classes to predict.")
        batch, key = (
            prepared(batch, state.normalisation),
            key_for(self._rebuilt.options.seed, VALIDATE),
        )
        logits = classifier.logits(state.params, bits_as_keys(state.model_state), batch, key)
        return jax.lax.top_k(jax.nn.softmax(logits[:, : len(self._names)]), self._top)
