"""Sorts the arrays of one or more files into training and validation columns, by their names."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bspmpi.errors import UsageError
from bspmpi.loaders import names
from bspmpi.loaders.columns import Piece, Stored, is_text
from bspmpi.loaders.dataset import Dataset, Split


@dataclass(frozen=True)
class Catalogue:
    path: Path
    pieces: list[Piece]
    attributes: dict[str, Any] = field(default_factory=dict)


def gather(name: str, files: list[Catalogue], purpose: str = "train") -> Dataset:
    """`purpose` is the split of arrays whose names, files and folders all leave it open."""
    shards: dict[str, dict[Path, dict[str, Piece]]] = defaultdict(dict)
    class_names: tuple[str, ...] = ()
    for file in files:
        lists = [piece for piece in file.pieces if _lists_classes(piece, file)]
        for piece in lists:
            class_names = class_names or tuple(as_text(piece.read(0, piece.shape[0], 0)))
        by_file = _split_of_file(file.path, files) if len(files) > 1 else None
        arrays = [piece for piece in file.pieces if piece not in lists]
        for split, column, piece in _sorted_into_splits(arrays, by_file or purpose):
            own = shards[split].setdefault(file.path, {})
            if column in own:
                raise UsageError(
                    f"{own[column].name} and {piece.name} in {file.path} would both be the "
                    f"{split} split's {column}. Rename one."
                )
            own[column] = piece

    splits = {split: _joined(found) for split, found in shards.items()}
    held_out = next((split for split in ("val", "test") if split in splits), None)
    if not splits or ("train" not in splits and purpose == "train"):
        found = ", ".join(piece.name for file in files[:3] for piece in file.pieces) or "no arrays"
        raise UsageError(f"{name} has no training data. It holds {found}.")
    notes = ["its test split serves for validation"] * (held_out == "test")
    notes += ["its test split is not used"] * (held_out == "val" and "test" in splits)
    notes += [f"{len(files):,} files"] * (len(files) > 1)
    facts = files[0].attributes
    return Dataset(
        name,
        splits.get("train", {}),
        splits[held_out] if held_out else {},
        tuple(notes),
        class_names,
        flip=bool(facts.get("flip", True)),
        shift=int(facts["shift"]) if "shift" in facts else None,
    )


def as_text(values: Any) -> list[str]:
    return [
        value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
        for value in values.ravel().tolist()
    ]


def _lists_classes(piece: Piece, file: Catalogue) -> bool:
    """A list of class names, and not a name for each sample."""
    if piece.name.lower().rpartition("/")[2] not in names.CLASS_NAMES or not is_text(piece.dtype):
        return False
    others = [other.name for other in file.pieces if other is not piece]
    return bool(names.called(names.LABELS, (names.without_split(name)[1] for name in others)))


def _split_of_file(path: Path, files: list[Catalogue]) -> str | None:
    """A folder's name counts only if it sets this file apart from others."""
    alone = all(file.path.parent == path.parent for file in (files[0], files[-1]))
    return names.split_in(path.stem) or (None if alone else names.split_in(path.parent.name))


def _sorted_into_splits(pieces: list[Piece], default: str) -> list[tuple[str, str, Piece]]:
    parsed = [(*names.without_split(piece.name), piece) for piece in pieces]
    largest = max(parsed, key=lambda entry: math.prod(entry[2].shape), default=None)
    if largest and largest[0]:  # What is in no split is then about the data set as a whole.
        return [(split, name, piece) for split, name, piece in parsed if split]
    # Beside `images`, `test_images` is another split's, but `test_score` is just a name.
    unsplit = {name for split, name, _ in parsed if not split}
    return [
        (split, name, piece)
        if split and split != default and name in unsplit
        else (default, piece.name.strip("/"), piece)
        for split, name, piece in parsed
    ]


def _joined(shards: dict[Path, dict[str, Piece]]) -> Split:
    columns: dict[str, list[Piece]] = defaultdict(list)
    for pieces in shards.values():
        for name, piece in pieces.items():
            columns[name].append(piece)
    return {name: Stored(name, pieces) for name, pieces in columns.items()}
