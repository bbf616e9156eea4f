"""Opens whatever `--data` names."""

import dataclasses
import glob
from pathlib import Path

from bspmpi import plugins
from bspmpi.errors import UsageError
from bspmpi.loaders.dataset import Dataset
from bspmpi.loaders.names import naturally
from bspmpi.loaders.sources import demo, hdf5, python, theano
from bspmpi.loaders.sources.splits import gather

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5py", ".mat")
_PREPARE = "convert it with: python -m bspmpi.data prepare"


def open_data(path: Path | None, val_path: Path | None = None) -> Dataset:
    data = open_source(path, "train") if path else demo.open_demo()
    return with_validation(data, open_source(val_path, "val")) if val_path else data


def open_held_out(path: Path) -> Dataset:
    """A file with nothing but validation or test data gives that as its only split."""
    data = open_source(path, "val")
    if data.train:
        return data
    return dataclasses.replace(data, train=data.val, val={}, class_names=data.val_class_names)


def with_validation(data: Dataset, other: Dataset) -> Dataset:
    notes = tuple(note for note in data.notes if "validation" not in note)
    return dataclasses.replace(
        data,
        val=other.val or other.train,
        val_class_names=other.val_class_names if other.val else other.class_names,
        notes=(*notes, f"validation from {other.name}"),
        random=data.random or other.random,
    )


def holds_data(folder: Path) -> bool:
    return bool(theano.batch_folders(folder) or files_under(folder, HDF5_SUFFIXES))


def open_source(path: Path, purpose: str) -> Dataset:
    if plugins.names_a_file(str(path)):
        return python.open_function(str(path))
    if theano.batch_folders(path):
        return theano.open_folder(path)
    files = files_under(path, HDF5_SUFFIXES)
    if not files:
        raise UsageError(
            f"{path} holds no HDF5 files or .hkl batches. If it holds images or another "
            f"format, {_PREPARE} {path} OUT.h5"
        )
    return gather(str(path), [hdf5.catalogue(file) for file in files], purpose)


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
    return sorted((file for file in found if not file.is_dir()), key=naturally)


def is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)
