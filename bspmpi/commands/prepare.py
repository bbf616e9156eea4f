"""`data prepare`: converts a data set to a native HDF5 file, or to Theano-MPI's folder."""

import itertools
import json
import re
import signal
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

import cv2
import h5py
import numpy as np

from bspmpi.errors import UsageError
from bspmpi.files import PARTIAL_SUFFIX, check_output, replacing, write_errors
from bspmpi.loaders import guessing, resolving, sources
from bspmpi.loaders.crops import centre_square, shrunk
from bspmpi.loaders.dataset import Array, Column, Dataset, as_text, is_text
from bspmpi.loaders.images import Images
from bspmpi.loaders.labels import ClassIndices, NotClassLabels
from bspmpi.loaders.sampler import hashed
from bspmpi.loaders.sources import splits, theano
from bspmpi.loaders.sources.image_folders import ImageFiles, holds_images, in_order, open_folders
from bspmpi.loaders.sources.raw_formats import open_raw
from bspmpi.loaders.spec import DataSpec, LabelMap, Needs
from bspmpi.options import DataOptions, PrepareOptions, flag
from bspmpi.text import counted, facts_text, listed, size

_SIZE_FOR_VARIED_IMAGES = 256
_JPEG_QUALITY = 95
_WRITE_BYTES = 16 << 20


@dataclass(frozen=True)
class _Part:
    """What one split of the output will hold: these rows of these columns."""

    columns: dict[str, Column]
    rows: Array
    classes: Column | None = None  # each sample's class index
    class_names: tuple[str, ...] = ()  # the list that the labels in `columns` follow


class _NotBytes(Exception):
    """An image has values that uint8 cannot hold."""


@dataclass(frozen=True)
class _Converter:
    """Each image as it will be stored: cropped to a size, or as JPEG."""

    size: int | None
    jpeg: bool
    as_bytes: bool = True

    def __str__(self) -> str:
        if self.jpeg:
            how = (
                f"short sides over {self.size} px scaled down to that"
                if self.size
                else "not resized"
            )
            return f"JPEG (quality {_JPEG_QUALITY} if saved anew) at their own aspect ratio, {how}"
        how = f"short side scaled to {self.size} px, then the centre square cropped"
        return f"{'uint8' if self.as_bytes else 'float32'}, {how if self.size else 'not resized'}"

    def each(self, part: _Part, title: str) -> Iterator[Array]:
        images, indices = part.columns["images"], part.rows.tolist()
        assert isinstance(images, Images)
        files = images.source
        if not isinstance(files, ImageFiles):  # Such columns keep state, so one thread reads them.
            return in_order(self._converted, (images[x] for x in indices), len(indices), title)

        def from_file(index: int) -> Array:
            if self.jpeg and (content := files.jpeg_as_it_is(index, self.size)):
                return np.frombuffer(content, np.uint8)
            return self._converted(images[index])

        return in_order(from_file, indices, len(indices), title)

    def _converted(self, image: Array) -> Array:
        if self.as_bytes and image.dtype != np.uint8:
            in_bytes = image.clip(0, 255).astype(np.uint8)
            if not np.array_equal(image, in_bytes):
                raise _NotBytes
            image = in_bytes
        if not self.jpeg:
            return centre_square(image, self.size) if self.size else image
        image = shrunk(image, self.size) if self.size else image
        if image.shape[2] not in (1, 3):
            raise UsageError(f"JPEG cannot hold {image.shape[2]} channels. Leave out --jpeg.")
        blue_first = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.shape[2] == 3 else image
        _, content = cv2.imencode(".jpg", blue_first, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
        return content.ravel()


def prepare(options: PrepareOptions) -> None:
    source, out = options.source, options.out
    if not (source and out):
        raise UsageError("give what to read and what to write: prepare SOURCE OUT. See --help.")
    _check_output(source, out, options)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    with write_errors(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, f".{out.name}.", out.parent) as scratch:
            dataset, varied = _open(source, options, Path(scratch))
            if any(file.resolve().is_relative_to(out.resolve()) for file in dataset.files()):
                raise UsageError(f"{source} reads its data from {out}. Write somewhere else.")
            notes = list(dataset.notes)
            parts, labels = _parts(dataset, options, notes)
            if options.val_fraction:
                parts = _holding_out(parts, options.val_fraction, options.seed)
            images = parts["train"].columns.get("images")
            varied |= isinstance(images, Images) and images.encoded
            default_size = _SIZE_FOR_VARIED_IMAGES if varied and not options.jpeg else None
            converter = _Converter(options.size or default_size, options.jpeg)
            converter = _write(out, Path(scratch), dataset, parts, labels, converter, options)

    facts = {split: counted(len(part.rows), "sample") for split, part in parts.items()}
    facts.setdefault("val", "none (--val-fraction holds some out)")
    if labels:
        facts |= {"classes": f"{labels.classes:,}", "images": str(converter)}
    if notes:
        facts["notes"] = "; ".join(notes)
    written = sum(path.stat().st_size for path in (out.rglob("*") if options.hkl else [out]))
    print(facts_text({**facts, "wrote": f"{out}, {size(written)}"}))


def _check_output(source: Path, out: Path, options: PrepareOptions) -> None:
    if options.hkl and options.jpeg:
        raise UsageError(".hkl batches cannot hold JPEG. Drop --hkl or --jpeg.")
    for path in filter(None, (source, options.val_data)):
        holds_shards = path.is_dir() and sources.holds_data(path) and not holds_images(path)
        joins = holds_shards and out.resolve().is_relative_to(path.resolve())
        matches = fnmatch(str(out.absolute()), str(path.absolute()))
        if joins or matches or path.resolve().is_relative_to(out.resolve()):
            raise UsageError(
                f"{out} would replace or join the data in {path}. Write somewhere else."
            )
    if out.exists() and not options.overwrite:
        raise UsageError(f"{out} is there already. Pass --overwrite to replace it.")
    if not options.hkl:
        check_output(out, "HDF5 data")
    elif out.exists() and not _is_earlier_hkl(out):
        raise UsageError(f"{out} is not an earlier output of this kind, so it is left alone.")


def _open(source: Path, options: PrepareOptions, scratch: Path) -> tuple[Dataset, bool]:
    """The data set, and whether it is image files that differ in size."""
    pictures = source.is_dir() and holds_images(source)
    dataset = None if pictures else open_raw(source, scratch)
    if pictures or (dataset is None and source.is_dir() and not sources.holds_data(source)):
        for name in ("images", "labels", "layout", "arrays", "classes"):
            if name in options.given:
                raise UsageError(f"{flag(name)} would have no effect on a folder of images.")
        return open_folders(source, options.val_data, keep_depth=not (options.jpeg or options.hkl))
    dataset = dataset or sources.open_source(source)
    sources.require_training_split(dataset)
    if val := options.val_data:
        dataset = sources.with_validation(
            dataset, open_raw(val, scratch) or sources.open_source(val)
        )
    return dataset, False


def _parts(
    dataset: Dataset, given: PrepareOptions, notes: list[str]
) -> tuple[dict[str, _Part], LabelMap | None]:
    """Images get class indices, and their label map. Other arrays are copied as they are."""
    options = DataOptions.of(
        {k: x for k, x in given.stated().items() if k in DataOptions.declared()}
    )
    train, used = dataset.splits["train"], guessing.used_splits(dataset)
    pictures = guessing.holds_images(train, options)
    if not pictures and (given.size or given.jpeg or given.hkl):
        raise UsageError(
            f"{dataset.name} holds no images, so --size, --jpeg and --hkl do not apply."
        )
    try:
        name = guessing.labels_array(train, dataset.name, options.labels)
        labels = guessing.label_map(dataset, used, name, options.classes)
        ClassIndices(guessing.label_column(train, name), labels, train, dataset.name)
    except UsageError as fault:
        if pictures and isinstance(fault, NotClassLabels):
            raise UsageError(
                f"{fault} To copy arrays as they are, name them with --arrays."
            ) from None
        if pictures or options.labels:
            raise
        labels = None  # They may be any model's targets.
        if not isinstance(fault, NotClassLabels):
            notes.append(f"the labels are copied, and not used for stratifying: {fault}")
    needs = Needs(images=True, labels=True, inputs=()) if pictures else Needs()
    spec = resolving.draft_spec(dataset, options, needs, labels)
    if unused := [name for name in train.arrays if name not in spec.arrays]:
        notes.append(f"left out: {listed(unused)} (--arrays copies numbers as they are)")

    parts = {split: _part(dataset, split, spec, options) for split in used}
    if "test" in dataset.splits.keys() - parts.keys():
        try:  # A test split often comes without its labels.
            parts["test"] = _part(dataset, "test", spec, options)
        except UsageError as fault:
            parts["test"] = _part(dataset, "test", spec, options, labelled=False)
            notes.append(f"the test split is kept without labels: {fault}")
    return parts, labels if pictures else None


def _part(
    dataset: Dataset, split: str, spec: DataSpec, options: DataOptions, labelled: bool = True
) -> _Part:
    own, labels = dataset.splits[split], spec.labels
    if not labelled:
        present = tuple(name for name in spec.arrays if guessing.counterpart(own, name))
        kept = tuple(name for name in present if not labels or name != labels.array)
        spec, labels = replace(spec, arrays=kept or spec.arrays[:1], labels=None), None
    indexed = replace(spec, needs=replace(spec.needs, labels=bool(labels)))
    view = resolving.matched_arrays(dataset, split, indexed, options)
    columns, rows = view.columns, np.arange(view.count)
    classes = columns[labels.array] if labels else None
    if view.image:
        stored = {"images": columns[view.image], **({"labels": classes} if classes else {})}
        return _Part(stored, rows, classes)
    if labels and isinstance(classes, ClassIndices):
        return _Part(columns | {labels.array: classes.source}, rows, classes, own.class_names)
    return _Part(columns, rows, None, own.class_names)


def _holding_out(parts: dict[str, _Part], fraction: float, seed: int) -> dict[str, _Part]:
    if "val" in parts:
        raise UsageError("the data has a validation split already. Leave out --val-fraction.")
    train = parts["train"]
    classes = (
        train.classes.take(train.rows).ravel() if train.classes else np.zeros(len(train.rows), int)
    )
    order = np.lexsort((hashed(seed, train.rows), classes))
    # Every so many in class order, so that each class gives its share.
    held = np.zeros(len(order), bool)
    held[order] = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.5)) > 0
    for emptied in np.setdiff1d(classes, classes[~held]) if train.classes else ():
        held[np.argmax(classes == emptied)] = False  # A rare class stays in training.
    if held.all() or not held.any():
        raise UsageError(f"--val-fraction {fraction} of {len(held)} samples leaves a split empty.")
    halves = {"train": train.rows[~held], "val": train.rows[held]}
    return parts | {split: replace(train, rows=rows) for split, rows in halves.items()}


def _write(
    out: Path,
    scratch: Path,
    dataset: Dataset,
    parts: dict[str, _Part],
    labels: LabelMap | None,
    converter: _Converter,
    options: PrepareOptions,
) -> _Converter:
    """Gives the converter that it used, which keeps floats only if bytes cannot hold the pixels."""
    try:
        if options.hkl:
            assert labels
            parts = parts | {"train": _mixed(parts["train"], options.seed)}
            _write_hkl(scratch / "new", dataset, parts, labels, converter, options.hkl)
            if out.exists():
                out.rename(scratch / "old")
            (scratch / "new").rename(out)
        else:
            with replacing(out, "HDF5 data") as partial:
                _write_native(partial, dataset, parts, labels, converter)
    except _NotBytes:
        if options.hkl or options.jpeg:
            raise UsageError("these pixels do not fit in 8 bits. Drop --hkl and --jpeg.") from None
        return _write(
            out, scratch, dataset, parts, labels, replace(converter, as_bytes=False), options
        )
    return converter


def _mixed(train: _Part, seed: int) -> _Part:
    """Files are listed class by class, but Theano-MPI trains on each batch file as it is."""
    images = train.columns["images"]
    if isinstance(images, Images) and isinstance(images.source, ImageFiles):
        return replace(train, rows=train.rows[np.argsort(hashed(seed, 1, train.rows))])
    return train


def _write_native(
    path: Path,
    dataset: Dataset,
    parts: dict[str, _Part],
    labels: LabelMap | None,
    converter: _Converter,
) -> None:
    # Through a Python file, a full disk is an ordinary OSError.
    with path.open("w+b") as raw, h5py.File(raw, "w") as file:
        if labels:
            file["class_names"] = _strings(labels.names)
            facts = {
                splits.CLASS_VALUES: json.dumps(labels.values),
                splits.FLIP: dataset.flip,
                splits.SHIFT: None if converter.size else dataset.shift,
                splits.SHORT_SIDE: converter.size if converter.jpeg else None,
            }
            file.attrs.update({name: x for name, x in facts.items() if x is not None})
        for split, part in parts.items():
            if part.class_names:
                file[f"{split}/class_names"] = _strings(part.class_names)
            for name, column in part.columns.items():
                where, count = f"{split}/{name}", len(part.rows)
                if not isinstance(column, Images):
                    _fill(file, where, count, _groups(column, part.rows))
                elif converter.jpeg:
                    stored = file.create_dataset(where, (count,), h5py.vlen_dtype(np.uint8))
                    for row, content in enumerate(converter.each(part, split)):
                        stored[row] = content
                else:
                    _fill(file, where, count, _stacks(part, converter, split))


def _write_hkl(
    folder: Path,
    dataset: Dataset,
    parts: dict[str, _Part],
    labels: LabelMap,
    converter: _Converter,
    batch_size: int,
) -> None:
    import hickle  # It is slow to import.

    (folder / "labels").mkdir(parents=True)
    (folder / "misc").mkdir()
    for name, lines in ((theano.CLASS_NAMES, labels.names), (theano.CLASS_VALUES, labels.values)):
        (folder / name).write_text("".join(f"{x}\n" for x in lines), "utf-8", "backslashreplace")
    if dataset.flip is not None:
        (folder / (theano.FLIP if dataset.flip else theano.NO_FLIP)).touch()
    for split, part in parts.items():
        if part.classes:
            np.save(
                folder / f"labels/{split}_labels.npy", part.classes.take(part.rows).astype("i8")
            )
        batches = folder / f"{split}_hkl_{batch_size}b"
        batches.mkdir()
        total = np.zeros(())
        for number, images in enumerate(_stacks(part, converter, split, batch_size)):
            planes = np.ascontiguousarray(images.transpose(3, 1, 2, 0))
            hickle.dump(planes, str(batches / f"{number:04}.hkl"))
            total = total + planes.sum(axis=3)
        if split == "train":
            np.save(folder / "misc/img_mean.npy", (total / len(part.rows)).astype(np.float32))


def _is_earlier_hkl(folder: Path) -> bool:
    """Whether it holds nothing that `_write_hkl` would not have written."""
    ours = r"labels/\w+_labels\.npy|misc/img_mean\.npy|(train|val|test)_hkl_\d+b/\d+\.hkl"
    marks = (theano.CLASS_NAMES, theano.CLASS_VALUES, theano.FLIP, theano.NO_FLIP)
    files = (str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())
    return folder.is_dir() and all(name in marks or re.fullmatch(ours, name) for name in files)


def _groups(column: Column, rows: Array) -> Iterator[Array]:
    step = max(1, _WRITE_BYTES // max(column.sample_bytes, 1))
    for start in range(0, len(rows), step):
        values = column.take(rows[start : start + step])
        if is_text(column.dtype):
            values = _strings(as_text(values)).reshape(values.shape)
        yield values.astype("i8") if isinstance(column, ClassIndices) else values


def _stacks(part: _Part, converter: _Converter, title: str, length: int = 0) -> Iterator[Array]:
    images, shape = converter.each(part, title), None
    for first in images:
        shape = shape or first.shape
        more = max(length or _WRITE_BYTES // first.nbytes, 1) - 1
        group = [first, *itertools.islice(images, more)]
        if any(image.shape != shape for image in group):
            raise UsageError("the images' sizes differ. Pass --size N, or --jpeg.")
        yield np.stack(group)


def _fill(file: h5py.File, name: str, count: int, groups: Iterator[Array]) -> None:
    """Contiguous and uncompressed, so that the loader can read any sample alone."""
    start = 0
    for group in groups:
        if not start:
            stored = file.create_dataset(name, (count, *group.shape[1:]), group.dtype)
        stored[start : start + len(group)] = group
        start += len(group)


def _strings(texts: Sequence[str]) -> Array:
    return np.array([text.encode(errors="backslashreplace") for text in texts], h5py.string_dtype())
