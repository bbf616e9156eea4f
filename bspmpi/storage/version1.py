"""Reads the checkpoints and config files of format version 1, as the runs that they were.

That version stored resolved options and some facts about the data, but no `DataSpec`.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bspmpi import plugins
from bspmpi.loaders.crops import Crop
from bspmpi.loaders.data import Data
from bspmpi.loaders.names import values_for
from bspmpi.loaders.spec import DataSpec, ImageSpec, LabelMap, Needs, Normalisation, SplitSpec
from bspmpi.options import LAUNCH, read_toml
from bspmpi.training.config import OPTIONS, RunConfig

_SHAPE, _CHECKSUM = "the shape of ", "the checksum of the {} "


def is_run_config(table: Mapping[str, Any]) -> bool:
    """Whether a run wrote it: a run wrote every option, even these."""
    return "run" not in table and {"out", "resume", "keep", "stall_timeout"} <= table.keys()


def config_table(options: Mapping[str, Any]) -> dict[str, Any]:
    """Nothing says which of them were inferred, so all count as given."""
    kept = {
        k: x for k, x in options.items() if k not in OPTIONS or OPTIONS[k].lifetime is not LAUNCH
    }
    if isinstance(kept.get("exchange"), str):
        kept["exchange"] = with_old_defaults(kept["exchange"])
    return kept | {"run": {"folder": options.get("out", ""), "inferred": {}}}


def with_old_defaults(exchange: str) -> str:
    old = {"diloco": "diloco,outer_lr=0.7,outer_momentum=0.9"}
    return ",".join(old.get(word, word) for word in plugins.split_list(exchange))


def read_header(
    attributes: Mapping[str, Any], normalisation: Mapping[str, Any], folder: Path | None
) -> tuple[RunConfig, DataSpec]:
    options, identity, classifier = (
        json.loads(attributes[name]) for name in ("options", "identity", "classifier")
    )
    data = json.loads(attributes.get("data", "{}"))  # 0.1.0 did not write it.
    if "out" not in options and folder and (folder / "config.toml").is_file():
        options["out"] = read_toml(folder / "config.toml").get("out", "")
    table, samples = config_table(options), identity["the number of training samples"]
    table["run"] |= {"ranks": int(attributes["ranks"]), "train_samples": samples}
    table["run"] |= {"code": {}, "changes": (), "first_version": 1}
    rule = with_old_defaults(identity["the rule"])
    named_wire = any(x.endswith("16") for x in plugins.split_list(options["exchange"]))
    strategy = f"{rule},auto{data.get('wire_bits', 16 if named_wire else 32)}"
    config = dataclasses.replace(RunConfig.from_table(table, folder), strategy=strategy)
    return config, _data_spec(config, identity, classifier or {}, data, normalisation)


def with_augmentation(data: Data, config: RunConfig) -> DataSpec:
    """To go on training. The crop came from the data, and flips were on unless it said no."""
    spec, dataset = data.spec, data.dataset
    if not spec.crop:
        return spec
    flip = dataset.flip is not False if config.flip is None else config.flip
    kind = Crop.fitting(spec.crop.size, data.training_pixels(spec).size, config.crop).kind
    crop = dataclasses.replace(spec.crop, kind=kind, shift=dataset.shift, flip=flip)
    return dataclasses.replace(spec, crop=crop)


def _data_spec(
    config: RunConfig,
    identity: Mapping[str, Any],
    classifier: Mapping[str, Any],
    data: Mapping[str, Any],
    normalisation: Mapping[str, Any],
) -> DataSpec:
    shapes = {k.removeprefix(_SHAPE): tuple(x) for k, x in identity.items() if k.startswith(_SHAPE)}
    names = tuple(classifier.get("class_names", ()))
    origin: dict[str, Any] = {"inputs": "images", "labels": "labels", "first_label": 0} | (
        data.get("origin") or {}
    )
    inputs, label_array = origin["inputs"], origin["labels"]
    labels = _label_map(label_array, names, origin["first_label"]) if names else None
    checked = _spot_checks(data, "training")
    images = crop = None
    arrays: tuple[str, ...]
    if normalisation:  # A model of images got nothing else but a classifier's labels.
        needs = Needs(images=True, labels=bool(names), inputs=())
        arrays = (inputs, label_array) if names else (inputs,)
        size = origin.get("size") and tuple(origin["size"])
        channels, in_bytes = (
            origin.get("channels", shapes["image"][2]),
            origin.get("in_bytes", True),
        )
        images = ImageSpec(
            inputs,
            config.layout and config.layout.upper(),
            size,
            channels,
            in_bytes,
            origin.get("short_side"),
        )
        height, width, _ = shapes["image"]
        crop = Crop(
            (height, width), "pad", classifier["centre_crop"], random=config.augment is not False
        )
    elif names:
        needs = Needs(labels=label_array, inputs=(inputs,))
        arrays = (inputs, label_array)
        if config.transform:
            arrays = (label_array, *(name for name in checked or [inputs] if name != label_array))
        shapes = {"label": (), inputs: shapes[inputs]}
    else:
        needs = Needs()
        # A transform got every array, and the text among them was never checked.
        arrays = config.arrays or (() if config.transform else tuple(shapes))

    splits = {}
    for split, title in (("train", "training"), ("val", "validation")):
        found = _spot_checks(data, title)
        if images:
            found = {
                name: found[x]
                for name, x in zip(arrays, ("images", "labels"), strict=False)
                if x in found
            }
        splits[split] = SplitSpec(config.train_samples if split == "train" else 0, found, {})
    answers = {"train_samples": config.train_samples} | data.get("info", {})
    return DataSpec(
        needs, arrays, shapes, images, crop, labels,
        Normalisation.of(normalisation) if normalisation else None,
        validation="val", test_picks_best=True, splits=splits, demo=not config.data,
        answers=answers, as_version_1=True,
    )  # fmt: skip


def _label_map(array: str, names: tuple[str, ...], first: int) -> LabelMap:
    """Where the data named no classes, their names were their stored values."""
    values = values_for(names)
    if first:
        values = tuple(str(first + index) for index in range(len(names)))
    return LabelMap(array, values, names)


def _spot_checks(data: Mapping[str, Any], title: str) -> dict[str, str]:
    prefix, content = _CHECKSUM.format(title), data.get("content", {})
    return {k.removeprefix(prefix): x for k, x in content.items() if k.startswith(prefix)}
