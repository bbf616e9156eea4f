"""A run's model again, from its code and what its checkpoint says of the data."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bspmpi import plugins
from bspmpi.building import Builder
from bspmpi.errors import UsageError
from bspmpi.files import replacing
from bspmpi.loaders.crops import Crop
from bspmpi.loaders.held_out import Preprocessing, are_numbers
from bspmpi.loaders.info import DataInfo, Reading
from bspmpi.loaders.loader import Loader
from bspmpi.loaders.plans import Origin
from bspmpi.loaders.sources import open_data
from bspmpi.model import Batch, Model
from bspmpi.options import DataOptions, InferenceOptions, TrainOptions
from bspmpi.storage.weights import Trained
from bspmpi.training.adapting import adapted
from bspmpi.training.state import TrainState, prepared, weight_shapes
from bspmpi.trees import filled


class Rebuilt:
    def __init__(self, trained: Trained, given: InferenceOptions, loader: Loader) -> None:
        self._loader = loader
        self.trained, header = trained, trained.header
        self.options = TrainOptions(**TrainOptions.checked(header.options))
        if given.transform and not self.options.transform:
            raise UsageError("the run had no transform, so leave out --transform.")
        transform = plugins.absolute(given.transform) if given.transform else self.options.transform
        self.options = dataclasses.replace(self.options, transform=transform)
        if not (reference := given.model or self.options.model):
            raise UsageError(
                f"{trained.path} was trained on a function given to fit. Say where its code is, "
                "with --model file.py:function."
            )
        self.info = DataInfo(self._from_header, header.data.get("info"))
        model = Builder(reference, self.options.set)(self.info)
        if model.images != bool(trained.normalisation):
            raise UsageError(f"{trained.path} is of another model than {reference}.")
        self.model: Model = adapted(model, self.options.precision)
        assert self.options.batch_size
        self.local_batch = -(-self.options.batch_size // (header.ranks * self.options.accumulate))

    @property
    def shapes(self) -> dict[str, list[int]]:
        """Of a training sample's arrays."""
        prefix, identity = "the shape of ", self.trained.header.identity
        return {key[len(prefix) :]: x for key, x in identity.items() if key.startswith(prefix)}

    @property
    def preprocessing(self) -> Preprocessing:
        trained, facts, crop = self.trained, self.trained.header.classifier, None
        if facts and facts["size"]:
            crop = Crop(tuple(facts["size"]), "random", facts["centre_crop"], random=False)
        wide = bool(jax.config.values["jax_enable_x64"])
        known = self.options.transform, trained.normalisation, trained.class_names
        return Preprocessing(self._origin(), crop, *known, wide)

    def _origin(self) -> Origin:
        if stored := self.trained.header.data.get("origin"):
            return Origin(**stored)
        # 0.1.0 did not record it. Only a transform needs the arrays' names.
        if self.options.transform:
            return self._reading.images.origin or Origin()
        first = int(are_numbers(self.trained.class_names, 1))
        return Origin(first_label=first, channels=self.shapes["image"][2])

    def state(self, batch: Batch) -> TrainState:
        trained = self.trained
        like = weight_shapes(self.model, prepared(batch, trained.normalisation))
        weights = filled(like, trained.arrays, f"{trained.path} is of another model")
        return TrainState(
            np.int32(trained.step), optimizer=None, rule=None,
            normalisation=trained.normalisation, **weights,
        )  # fmt: skip

    def _from_header(self, question: str) -> Any:
        """For what the model did not ask in training. The data is the last resort."""
        header, names = self.trained.header, self.trained.class_names
        shapes = self.shapes
        known = {
            "classes": self.options.classes,
            "class_names": names or None,
            "train_samples": header.identity["the number of training samples"],
            **(
                {"image_shape": shapes["image"]}
                if self.trained.normalisation
                else {"shapes": shapes}
            ),
        }
        if known.get(question) is None:
            return self._reading.answer(question)
        return known[question]

    @functools.cached_property
    def _reading(self) -> Reading:
        data = self._loader.call(open_data, self.options.data, self.options.val_data)
        reading = Reading(data, self.options.only(DataOptions), self._loader.call)
        if not self.trained.header.classifier:
            reading.keep_labels_as_stored()
        return reading


def write_json(path: Path, results: Any) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_text(json.dumps(results) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None
