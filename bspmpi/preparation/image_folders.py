"""Folders of image files, a folder a class, under train/ and val/ or not."""

import io
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from bspmpi.errors import UsageError
from bspmpi.loaders import names
from bspmpi.loaders.dataset import Array, Column
from bspmpi.loaders.sources import is_hidden
from bspmpi.preparation.parallel import in_order
from bspmpi.preparation.samples import Collection, Part

_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")


class ImageFiles(Column):
    def __init__(self, paths: Sequence[Path], shape: tuple[int, ...], deep: bool) -> None:
        self.name, self.count, self.shape, self.dtype = "images", len(paths), shape, np.dtype("u1")
        self._paths, self._deep = paths, deep

    def where(self, index: int) -> str:
        return str(self._paths[index])

    def __getitem__(self, index: int) -> Array:
        with Image.open(self._paths[index]) as stored:
            image = ImageOps.exif_transpose(stored)
        if self._deep:
            return np.asarray(image, np.float32)[..., None]
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.atleast_3d(np.asarray(image.convert("L" if self.shape[2] == 1 else "RGB")))

    def jpeg_as_it_is(self, index: int, short_side: int | None) -> bytes | None:
        """The file's own bytes, if decoding them gives the image as it should be."""
        content = self._paths[index].read_bytes()
        with Image.open(io.BytesIO(content)) as image:
            plain = image.format == "JPEG" and image.mode in ("RGB", "L")
            upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            small = short_side is None or min(image.size) <= short_side
        return content if plain and upright and small else None


def holds_images(root: Path) -> bool:
    """Whether two or more folders in it have image files, whatever else lies about."""
    suffixes, found = Image.registered_extensions().keys() - {".h5", ".hdf"}, set()
    for folder, _, files in os.walk(root, followlinks=True):
        if Path(folder) != root and any(Path(name).suffix.lower() in suffixes for name in files):
            found.add(folder)
        if len(found) > 1:
            return True
    return False


def open_folders(root: Path, val_root: Path | None, keep_depth: bool) -> Collection:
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
        raise UsageError(
            f"{roots['train']} has images in {len(class_names)} of its folders. Give each of two "
            "or more classes a folder of its own there."
        )
    sizes = {size for size, _ in usable.values()}
    grey = all(mode in _GREY_MODES for _, mode in usable.values())
    wide = sum(mode.startswith("I") for _, mode in usable.values())
    deep = keep_depth and wide == len(usable)
    shape = (*next(iter(sizes))[::-1], 1 if grey else 3)
    parts, numbers = {}, {name: number for number, name in enumerate(class_names)}
    for split, classes in listed.items():
        pairs = [
            (path, name) for name, files in classes.items() for path in files if path in usable
        ]
        if unknown := [name for _, name in pairs if name not in numbers]:
            raise UsageError(f"{roots[split] / unknown[0]} is a class with no training images.")
        if not pairs:
            raise UsageError(f"{roots[split]} has no images in folders named for their classes.")
        images = ImageFiles([path for path, _ in pairs], shape, deep)
        parts[split] = Part.of_images(images, np.array([numbers[name] for _, name in pairs]))
    notes = [f"skipped {len(paths) - len(usable):,} files"] * (len(paths) > len(usable))
    notes += [f"{wide:,} images of 16 bits were cut to their top 8"] * (wide > 0 and not deep)
    return Collection(parts, tuple(class_names), varied=len(sizes) > 1, notes=notes)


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
    held_out = by_split["val"] or by_split["test"]
    if len(train) > 1 or len(held_out) > 1:
        choices = ", ".join(folder.name for folder in (*train, *held_out))
        raise UsageError(f"{root} has {choices}. Give one as SOURCE, and one as --val-data.")
    for other in sorted({*root.iterdir()} - {*train, *held_out}):
        if not is_hidden(Path(other.name)):
            report_skipped(other, "in neither the training nor the validation folder")
    return {"train": train[0], **({"val": held_out[0]} if held_out else {})}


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
        return "not an image"
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        return f"broken ({error})"
    return size, mode


def report_skipped(path: Path, reason: str) -> None:
    print(f"skipped {path}: {reason}", file=sys.stderr)


warnings.filterwarnings("ignore", module=r"PIL\.")  # on odd metadata, which is not used
