"""Opens whatever `--data` names, or else the demo set."""

import dataclasses
import glob
import re
from pathlib import Path

import cv2
import h5py
import numpy as np

from bspmpi import plugins
from bspmpi.errors import UsageError
from bspmpi.files import cache_folder, replacing
from bspmpi.loaders import names
from bspmpi.loaders.dataset import Dataset
from bspmpi.loaders.sources import hdf5, python, theano
from bspmpi.loaders.sources.splits import FLIP, SHIFT, gather

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5py", ".mat", ".nc", ".nc4")
_CHECKPOINT = re.compile(r"checkpoints/step-[0-9]{8,}\.h5")
_DEMO_PIXELS = 32


def open_dataset(
    path: Path | None, val_path: Path | None = None, with_test: bool = False
) -> Dataset:
    """A run's data, which has a training split."""
    dataset = open_source(path, with_test) if path else _open_demo()
    require_training_split(dataset)
    return with_validation(dataset, open_source(val_path)) if val_path else dataset


def require_training_split(dataset: Dataset) -> None:
    if "train" not in dataset.splits:
        found = "; ".join(f"{name}: {split}" for name, split in dataset.splits.items())
        raise UsageError(f"{dataset.name} has no training data. It holds {found}.")


def with_validation(dataset: Dataset, other: Dataset) -> Dataset:
    return dataclasses.replace(
        dataset,
        splits={**dataset.splits, "val": other.splits[chosen_split(other)]},
        notes=(*dataset.notes, f"validation from {other.name}"),
        unsplit=False,
        opened=frozenset(dataset.files() | other.files()),
    )


def chosen_split(dataset: Dataset, given: str | None = None, *arrays: str | None) -> str:
    """The split to measure or predict. A given array's name may name it too, as `test/x` does."""
    own_names = {name for split in dataset.splits.values() for name in split.arrays}
    named = {names.without_split(name)[0] for name in arrays if name and name not in own_names}
    wanted = sorted(split for split in {given, *named} if split)
    if len(wanted) > 1:
        raise UsageError(f"the options name the splits {' and '.join(wanted)}. Name just one.")
    if not wanted or dataset.unsplit:
        return next(split for split in ("val", "test", "train") if split in dataset.splits)
    if wanted[0] not in dataset.splits:
        raise UsageError(
            f"{dataset.name} has no {wanted[0]} split. It has {' and '.join(dataset.splits)}."
        )
    return wanted[0]


def holds_data(folder: Path) -> bool:
    return bool(theano.batch_folders(folder) or files_under(folder, HDF5_SUFFIXES))


def open_source(path: Path, with_test: bool = False) -> Dataset:
    if plugins.names_a_file(str(path)):
        return python.open_function(str(path), with_test)
    if theano.batch_folders(path):
        return theano.open_folder(path)
    files = files_under(path, HDF5_SUFFIXES)
    if not files:
        refuse_other_formats(path)
        raise UsageError(
            f"{path} holds no HDF5 files or .hkl batches. If it holds images or another format, "
            f"convert it with: python -m bspmpi.data prepare {path} OUT.h5"
        )
    return gather(str(path), [hdf5.catalogue(file) for file in files], path)


def refuse_other_formats(folder: Path) -> None:
    """If what a folder holds is tables or pointers, which `prepare` cannot read either."""
    for file in files_under(folder, (".csv", ".tsv", ".csv.gz", ".parquet", ".arrow"))[:1]:
        raise UsageError(hdf5.other_format(file) or f"{file} is in no format that is read.")


def files_under(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """A file, those that a pattern matches, or those of these types in a folder or just below."""
    if path.is_file():
        return [path]
    if path.is_dir():
        found = [*path.glob("*"), *path.glob("*/*")]
        found = [file for file in found if file.name.lower().endswith(suffixes)]
        found = [file for file in found if not is_hidden(file.relative_to(path))]
    elif not (found := list(map(Path, glob.glob(str(path), recursive=True)))):  # noqa: PTH207
        raise UsageError(f"there is no data file {path}. Check the path.")
    files = (file for file in found if not (file.is_dir() or _is_checkpoint(file)))
    return sorted(files, key=names.naturally)


def _is_checkpoint(path: Path) -> bool:
    """By its name, since one that a run is writing or removing cannot be opened."""
    return bool(_CHECKPOINT.fullmatch(f"{path.absolute().parent.name}/{path.name}"))


def is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def _open_demo() -> Dataset:
    """The UCI handwritten digits (Alpaydin and Kaynak) that scikit-learn ships."""
    path = cache_folder("data") / "digits-v1.h5"
    if not path.exists():
        with replacing(path) as partial:
            _write_demo(partial)
    dataset = gather("the built-in demo set, handwritten digits", [hdf5.catalogue(path)])
    return dataclasses.replace(dataset, demo=True)


def _write_demo(path: Path) -> None:
    from sklearn.datasets import load_digits  # It takes a second to import.

    digits = load_digits()
    small = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    grey = np.stack([cv2.resize(image, (_DEMO_PIXELS, _DEMO_PIXELS)) for image in small])
    images = np.repeat(grey[..., None], 3, axis=-1)
    held_out = np.arange(len(images)) % 5 == 0
    with h5py.File(path, "w", locking=False) as file:
        file.attrs.update({FLIP: False, SHIFT: 1})
        for split, rows in (("train", ~held_out), ("val", held_out)):
            file[f"{split}/images"] = images[rows]
            file[f"{split}/labels"] = digits.target[rows]
