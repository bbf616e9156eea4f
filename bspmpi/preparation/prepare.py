"""One conversion, from its options to a whole output or none."""

import signal
import tempfile
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

from bspmpi.errors import JobError, UsageError
from bspmpi.files import PARTIAL_SUFFIX, replacing
from bspmpi.loaders import roles
from bspmpi.loaders.dataset import Dataset
from bspmpi.loaders.labels import read_labels
from bspmpi.loaders.plans import image_columns, plain_plan
from bspmpi.loaders.sampler import hashed
from bspmpi.loaders.sources import holds_data, open_data, open_source, with_validation
from bspmpi.loaders.sources.raw_formats import open_raw
from bspmpi.options import DataOptions, PrepareOptions
from bspmpi.preparation.converting import Converter, NotBytes
from bspmpi.preparation.image_folders import ImageFiles, holds_images, open_folders
from bspmpi.preparation.samples import Collection, Part
from bspmpi.preparation.writing import is_earlier_hkl, write_hkl, write_native
from bspmpi.settings import flag
from bspmpi.text import counted, facts_text, size

_SIZE_FOR_VARIED_IMAGES = 256


def prepare(options: PrepareOptions) -> None:
    source, out = options.source, options.out
    if not (source and out) or options.data:
        raise UsageError("give what to read and what to write: prepare SOURCE OUT. See --help.")
    _check_output(source, out, options)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, f".{out.name}.", out.parent) as scratch:
            collection = _collect(source, options, Path(scratch))
            if options.val_fraction:
                collection = collection.holding_out(options.val_fraction, options.seed)
            converter = _write(collection, options, out, Path(scratch))
    except OSError as error:
        raise JobError(f"cannot write {out}: {error}") from None

    facts = {split: counted(len(part.rows), "sample") for split, part in collection.parts.items()}
    facts.setdefault("val", "none (--val-fraction holds some out)")
    if collection.class_names:
        facts["classes"] = f"{len(collection.class_names):,}"
        facts["images"] = str(converter)
    if collection.notes:
        facts["notes"] = "; ".join(collection.notes)
    written = sum(path.stat().st_size for path in (out.rglob("*") if options.hkl else [out]))
    print(facts_text({**facts, "wrote": f"{out}, {size(written)}"}))


def _check_output(source: Path, out: Path, options: PrepareOptions) -> None:
    if options.hkl and options.jpeg:
        raise UsageError(".hkl batches cannot hold JPEG. Drop --hkl or --jpeg.")
    inputs = [path for path in (source, options.val_data) if path]
    for path in inputs:
        beside_shards = path.is_dir() and holds_data(path) and not holds_images(path)
        among = beside_shards and out.resolve().is_relative_to(path.resolve())
        if among or path.resolve().is_relative_to(out.resolve()) or fnmatch(str(out), str(path)):
            raise UsageError(
                f"{out} would replace or join the data in {path}. Write somewhere else."
            )
    if not out.exists():
        return
    if not options.overwrite:
        raise UsageError(f"{out} is there already. Pass --overwrite to replace it.")
    if out.is_dir() != bool(options.hkl) or (out.is_dir() and not is_earlier_hkl(out)):
        raise UsageError(f"{out} is not an earlier output of this kind, so it is left alone.")


def _collect(source: Path, options: PrepareOptions, scratch: Path) -> Collection:
    pictures = source.is_dir() and holds_images(source)
    data = None if pictures else open_raw(source, scratch, "train")
    if pictures or (data is None and source.is_dir() and not holds_data(source)):
        for name in ("images", "labels", "layout", "arrays", "classes"):
            if getattr(options, name):
                raise UsageError(f"{flag(name)} would have no effect on a folder of images.")
        return open_folders(source, options.val_data, keep_depth=not (options.jpeg or options.hkl))
    data = data or open_data(source)
    if val := options.val_data:
        data = with_validation(data, open_raw(val, scratch, "val") or open_source(val, "val"))
    if roles.is_for_classifier(data, options):
        return _images(data, options)
    if options.size or options.jpeg or options.hkl:
        raise UsageError(f"{source} holds no images, so --size, --jpeg and --hkl do not apply.")
    plan = plain_plan(data, DataOptions(arrays=options.arrays), wide=True)
    parts = {split: Part.of(view.columns) for split, view in plan.views.items()}
    return Collection(parts, notes=[*data.notes, *plan.notes])


def _images(data: Dataset, options: PrepareOptions) -> Collection:
    labels = read_labels(data, options.labels, options.classes)
    images, notes = image_columns(data, options, labels)
    parts = {
        split: Part.of_images(column, np.concatenate([*labels.columns[split].scan()]).ravel())
        for split, column in images.items()
    }
    if unused := [name for name in data.train if name not in (images["train"].name, labels.name)]:
        notes += (f"left out: {', '.join(unused)} (--arrays copies arrays as they are)",)
    varied = images["train"].encoded
    return Collection(parts, labels.class_names, varied, data.flip, [*data.notes, *notes])


def _write(collection: Collection, options: PrepareOptions, out: Path, scratch: Path) -> Converter:
    needs_size = collection.varied and not options.jpeg
    converter = Converter(
        options.size or (_SIZE_FOR_VARIED_IMAGES if needs_size else None), options.jpeg
    )
    try:
        if options.hkl:
            write_hkl(scratch / "new", _mixed(collection, options.seed), converter, options.hkl)
            if out.exists():
                out.rename(scratch / "old")
            (scratch / "new").rename(out)
            return converter
        with replacing(out) as partial:
            write_native(partial, collection, converter)
    except NotBytes:
        if options.hkl or options.jpeg:
            raise UsageError("these pixels do not fit in 8 bits. Drop --hkl and --jpeg.") from None
        converter = replace(converter, as_bytes=False)
        with replacing(out) as partial:
            write_native(partial, collection, converter)
    return converter


def _mixed(collection: Collection, seed: int) -> Collection:
    """Files are listed class by class, but Theano-MPI trains on each batch file as it is."""
    train = collection.parts["train"]
    if isinstance(train.columns["images"], ImageFiles):
        train = replace(train, rows=train.rows[np.argsort(hashed(seed, 1, train.rows))])
    return replace(collection, parts={**collection.parts, "train": train})
