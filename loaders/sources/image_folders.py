"""Folders of image files, a folder a class, under train/ and val/ or not."""

import io
import itertools
import os
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from tqdm import tqdm

from bspmpi import plugins
from bspmpi.errors import UsageError, printable
from bspmpi.loaders import names
from bspmpi.loaders.crops import centre_square, shrunk
from bspmpi.loaders.dataset import Array, Column, Dataset, InMemory, Split
from bspmpi.loaders.images import decode
from bspmpi.loaders.sources import HDF5_SUFFIXES, holds_data, is_hidden, refuse_other_formats
from bspmpi.loaders.sources.hdf5 import LFS_POINTER, head_of
from bspmpi.loaders.spec import ImageSpec

_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
_TASKS_IN_A_GROUP = 16
_POINTER = "a Git LFS pointer, not the data. Run `git lfs pull`"

T = TypeVar("T")
R = TypeVar("R")

warnings.filterwarnings("ignore", module=r"PIL\.")  # on odd metadata, which is not used


class ImageFiles(Column):
    """Grey or RGB. With `deep`, 16 bits are kept; otherwise they are cut to their top 8."""

    def __init__(self, paths: Sequence[Path], channels: int, deep: bool) -> None:
        self.name, self.count, self._paths = "images", len(paths), paths
        self._channels, self.dtype = channels, np.dtype("u2" if deep else "u1")
        self.shape = self[0].shape

    def where(self, index: int) -> str:
        return str(self._paths[index])

    def __getitem__(self, index: int) -> Array:
        image = decode(self._paths[index].read_bytes())
        if image is None:
            raise UsageError(f"{self.where(index)} is not a whole image.")
        if image.dtype != self.dtype:
            image = (image >> 8).astype(np.uint8)
        return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None] if self._channels == 1 else image

    def jpeg_as_it_is(self, index: int, short_side: int | None) -> bytes | None:
        """The file's own bytes, if decoding them gives the image as it should be."""
        content = self._paths[index].read_bytes()
        with Image.open(io.BytesIO(content)) as image:
            plain = image.format == "JPEG" and image.mode in ("RGB", "L")
            upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            small = short_side is None or min(image.size) <= short_side
        return content if plain and upright and small else None


class _AsPrepared(ImageFiles):
    """Each file as `prepare` would have stored it beside a run's training images."""

    def __init__(self, paths: Sequence[Path], like: ImageSpec, deep: bool) -> None:
        self._like = like
        super().__init__(paths, 1 if like.channels == 1 else 3, deep)

    def __getitem__(self, index: int) -> Array:
        image, size, short_side = super().__getitem__(index), self._like.size, self._like.short_side
        if size and size[0] == size[1]:
            return centre_square(image, size[0])
        return shrunk(image, short_side) if short_side else image


def open_image_files(paths: Sequence[Path], like: ImageSpec) -> tuple[Dataset, list[str]]:
    """Files and folders with no labels, and each image's path. In a folder, others are skipped."""
    modes: list[tuple[Path, str]] = []
    for path in paths:
        if not path.exists():
            raise UsageError(f"there is no file {path}. Check the path.")
        before = len(modes)
        for file in files_in(path) if path.is_dir() else [path]:
            found = examine(file)
            if not isinstance(found, str):
                modes.append((file, found[1]))
            elif file == path:
                raise UsageError(f"cannot read {path}: {found}.")
            else:
                report_skipped(file, found)
        if len(modes) == before:
            raise UsageError(f"{path} holds no image files.")
    files = [file for file, _ in modes]
    # `prepare` keeps 16 bits only where every training image has them.
    deep = not like.in_bytes and all(mode.startswith("I") for _, mode in modes)
    split = Split({like.array: _AsPrepared(files, like, deep)})
    return Dataset(str(files[0].parent), {"train": split}, layout="NHWC"), list(map(str, files))


def is_data_set(path: Path) -> bool:
    """As against an image file, or a folder of them."""
    if path.is_dir():
        return holds_data(path) and not any(map(_is_image_name, files_in(path)))
    return path.suffix.lower() in HDF5_SUFFIXES or plugins.names_a_file(str(path))


def _is_image_name(path: Path) -> bool:
    return path.suffix.lower() in Image.registered_extensions() and path.suffix not in HDF5_SUFFIXES


def holds_images(root: Path) -> bool:
    """Whether two or more folders in it have image files, whatever else lies about."""
    found = set()
    for folder, _, files in os.walk(root, followlinks=True):
        if Path(folder) != root and any(_is_image_name(Path(name)) for name in files):
            found.add(folder)
        if len(found) > 1:
            return True
    return False


def open_folders(root: Path, val_root: Path | None, keep_depth: bool) -> tuple[Dataset, bool]:
    """The data set, and whether its images differ in size."""
    roots = _split_folders(root) | ({"val": val_root} if val_root else {})
    listed = {split: _files_by_class(folder) for split, folder in roots.items()}
    paths = [path for classes in listed.values() for files in classes.values() for path in files]
    usable: dict[Path, tuple[tuple[int, int], str]] = {}
    for path, found in zip(paths, in_order(examine, paths, len(paths), "checking"), strict=True):
        if isinstance(found, str):
            report_skipped(path, found)
        else:
            usable[path] = found

    class_names = [name for name, files in listed["train"].items() if usable.keys() & {*files}]
    if len(class_names) < 2:
        if pointers := [path for path in paths if path.is_file() and _is_pointer(path)]:
            raise UsageError(f"{pointers[0]} is {_POINTER}.")
        if not usable:
            refuse_other_formats(root)
        raise UsageError(
            f"{roots['train']} has images in {len(class_names)} of its folders. Give each of two "
            "or more classes a folder of its own there."
        )
    sizes = {size for size, _ in usable.values()}
    grey = all(mode in _GREY_MODES for _, mode in usable.values())
    wide = sum(mode.startswith("I") for _, mode in usable.values())
    deep = keep_depth and wide == len(usable)
    splits, numbers = {}, {name: number for number, name in enumerate(class_names)}
    for split, classes in listed.items():
        pairs = [
            (path, name) for name, files in classes.items() for path in files if path in usable
        ]
        if not any(name in numbers for _, name in pairs):
            raise UsageError(
                f"{roots[split]} has no images in folders named for the training classes. A list "
                "of labels, such as Tiny ImageNet's val_annotations.txt, is not read. Move each "
                f"image into its class's folder, or give {roots['train']} as SOURCE and pass "
                "--val-fraction 0.1."
            )
        if unknown := [name for _, name in pairs if name not in numbers]:
            raise UsageError(f"{roots[split] / unknown[0]} is a class with no training images.")
        arrays = {
            "images": ImageFiles([path for path, _ in pairs], 1 if grey else 3, deep),
            "labels": InMemory("labels", np.array([numbers[name] for _, name in pairs])),
        }
        splits[split] = Split(arrays, tuple(class_names), names.values_for(class_names))
    notes = []
    if len(paths) > len(usable):
        notes.append(f"skipped {len(paths) - len(usable):,} files")
    if wide and not deep:
        notes.append(f"{wide:,} images of 16 bits were cut to their top 8")
    return Dataset(str(root), splits, tuple(notes), layout="NHWC"), len(sizes) > 1


def _split_folders(root: Path) -> dict[str, Path]:
    folders = [path for path in root.iterdir() if path.is_dir() and not is_hidden(Path(path.name))]
    by_split = defaultdict(list)
    for folder in folders:
        by_split[names.split_in(folder.name)].append(folder)
    # `train` may also be a class, beside `car` and `ship`; a split holds folders.
    train = [x for x in by_split["train"] if _holds_folders(x)]
    if not train:
        if stray := [x for x in (*by_split["val"], *by_split["test"]) if _holds_folders(x)]:
            raise UsageError(
                f"{stray[0]} looks like a split, but no folder beside it is named train. Give "
                "the training folder as SOURCE, and this one as --val-data."
            )
        return {"train": root}
    # A test set often comes without its labels, and so without a folder for each class.
    test = [x for x in by_split["test"] if _holds_folders(x) and _shares_a_class(x, train[0])]
    found = {"train": train, "val": by_split["val"], "test": test}
    for folders in found.values():
        if len(folders) > 1:
            choices = ", ".join(folder.name for folder in folders)
            raise UsageError(f"{root} has {choices}. Give one as SOURCE, and one as --val-data.")
    roots = {split: folders[0] for split, folders in found.items() if folders}
    for other in sorted({*root.iterdir()} - {*roots.values()}):
        if not is_hidden(Path(other.name)):
            report_skipped(other, "not a training, validation or labelled test folder")
    return roots


def _shares_a_class(folder: Path, train: Path) -> bool:
    return any((train / path.name).is_dir() for path in folder.iterdir())


def _holds_folders(folder: Path) -> bool:
    return any(path.is_dir() for path in folder.glob("[!.]*"))


def _files_by_class(root: Path) -> dict[str, list[Path]]:
    if not root.is_dir():
        raise UsageError(f"there is no folder {root}. Check the path.")
    classes = {}
    for entry in sorted(root.iterdir(), key=names.naturally):
        if entry.is_dir() and not is_hidden(Path(entry.name)):
            classes[entry.name] = files_in(entry)
        elif not is_hidden(Path(entry.name)):
            report_skipped(entry, "in no class's folder")
    return classes


def files_in(root: Path) -> list[Path]:
    walk = os.walk(root, followlinks=True)
    found = (Path(folder, name) for folder, _, files in walk for name in files)
    return sorted((x for x in found if not is_hidden(x.relative_to(root))), key=names.naturally)


def examine(path: Path) -> tuple[tuple[int, int], str] | str:
    """The upright size and the mode, or what is wrong with the file."""
    try:
        with Image.open(path) as image:
            turned = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
            size, mode = image.size[::-1] if turned else image.size, image.mode
            if image.mode == "F":
                return "its pixels are floats of no known range"
            image.draft(None, (1, 1))  # A JPEG is checked whole, at an eighth of its size.
            image.load()
    except UnidentifiedImageError:
        return _POINTER if _is_pointer(path) else "not an image"
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        return f"broken ({error})"
    return size, mode


def _is_pointer(path: Path) -> bool:
    return head_of(path).startswith(LFS_POINTER)


def report_skipped(path: Path, reason: str) -> None:
    print(printable(f"skipped {path}: {reason}"), file=sys.stderr)


def in_order(work: Callable[[T], R], items: Iterable[T], count: int, title: str) -> Iterator[R]:
    """Spreads the work over the cores. Decoding, scaling and encoding all release the GIL."""
    threads, remaining = len(os.sched_getaffinity(0)), iter(items)
    pending: deque[Future[list[R]]] = deque()
    # The bar is shown on a terminal only.
    with ThreadPoolExecutor(threads) as pool, tqdm(desc=title, total=count, disable=None) as bar:
        while (group := list(itertools.islice(remaining, _TASKS_IN_A_GROUP))) or pending:
            if group:
                pending.append(pool.submit(list, map(work, group)))
            if not group or len(pending) > 2 * threads:
                results = pending.popleft().result()
                bar.update(len(results))
                yield from results
