"""What `predict` is given, as views. This runs in a loader process."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bspmpi import plugins
from bspmpi.errors import UsageError
from bspmpi.loaders.dataset import Array
from bspmpi.loaders.held_out import Preprocessing, view_of
from bspmpi.loaders.images import Images
from bspmpi.loaders.plans import Origin
from bspmpi.loaders.sources import HDF5_SUFFIXES, open_held_out
from bspmpi.loaders.views import View
from bspmpi.options import DataOptions
from bspmpi.preparation.converting import Converter
from bspmpi.preparation.image_folders import ImageFiles, examine, files_in, report_skipped


@dataclass(frozen=True)
class Input:
    view: View
    names: Sequence[str] | str  # of each file, or of the one that holds them all

    def name_of(self, index: int) -> str:
        return f"{self.names}[{index}]" if isinstance(self.names, str) else self.names[index]


class _AsPrepared(ImageFiles):
    """Each file as `prepare` would have stored it beside the training images."""

    def __init__(self, paths: Sequence[Path], origin: Origin, deep: bool) -> None:
        super().__init__(paths, (1, 1, 1 if origin.channels == 1 else 3), deep)
        side = origin.size[0] if origin.size and origin.size[0] == origin.size[1] else None
        self._converter = Converter(side or origin.short_side, jpeg=not side)
        self.dtype = self[0].dtype

    def __getitem__(self, index: int) -> Array:
        return self._converter.scaled(super().__getitem__(index))


def gathered(paths: Sequence[Path], options: DataOptions, how: Preprocessing) -> list[Input]:
    """All are checked before any is classified."""
    inputs = []
    for holds_many, group in itertools.groupby(paths, _is_data_set):
        if not (holds_many or how.crop):
            raise UsageError(f"the model takes {how.origin.inputs}, from HDF5, and no image files.")
        if not holds_many:
            inputs.append(_of_files([file for path in group for file in _image_files(path)], how))
        for path in group if holds_many else ():
            data = open_held_out(path)
            split = "/val" * bool(data.val)
            inputs.append(Input(view_of(data, options, how, labelled=False), f"{path}{split}"))
    return inputs


def _is_data_set(path: Path) -> bool:
    return path.suffix.lower() in HDF5_SUFFIXES or plugins.names_a_file(str(path))


def _image_files(path: Path) -> list[tuple[Path, str]]:
    """With each one's mode. In a folder, what is no image is skipped, by name."""
    if not path.exists():
        raise UsageError(f"there is no file {path}. Check the path.")
    usable = []
    for file in files_in(path) if path.is_dir() else [path]:
        if not isinstance(found := examine(file), str):
            usable.append((file, found[1]))
        elif file == path:
            raise UsageError(f"cannot read {path}: {found}.")
        else:
            report_skipped(file, found)
    if not usable:
        raise UsageError(f"{path} holds no image files.")
    return usable


def _of_files(found: list[tuple[Path, str]], how: Preprocessing) -> Input:
    paths = [path for path, _ in found]
    # `prepare` keeps 16 bits only where every training image has them.
    deep = not how.origin.in_bytes and all(mode.startswith("I") for _, mode in found)
    images = Images(_AsPrepared(paths, how.origin, deep), "NHWC")
    return Input(how.view(images, None, str(paths[0].parent)), [str(path) for path in paths])
