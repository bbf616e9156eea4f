"""Sorts the arrays of one or more files into splits of columns, by their names."""

import functools
import json
import math
import operator
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bspmpi import text
from bspmpi.errors import UsageError
from bspmpi.loaders import names
from bspmpi.loaders.dataset import Column, Dataset, Piece, Split, Stored, as_text, is_text

# Attributes of a file.
FLIP, SHIFT, SHORT_SIDE = "bspmpi_flip", "bspmpi_shift", "bspmpi_short_side"
CLASS_VALUES = "bspmpi_class_values"
ATTRIBUTES = (FLIP, SHIFT, SHORT_SIDE, CLASS_VALUES)


@dataclass(frozen=True)
class Catalogue:
    path: Path
    pieces: list[Piece]
    attributes: dict[str, Any] = field(default_factory=dict)


def gather(name: str, files: list[Catalogue]) -> Dataset:
    """Arrays whose names, files and folders all leave their split open are training data."""
    shards: dict[str, dict[Path, dict[str, Piece]]] = defaultdict(dict)
    listed: dict[str, tuple[str, ...]] = {}
    unused: list[str] = []
    says_train = False
    for file, by_file in zip(files, _splits_of_files(files), strict=True):
        lists = {piece: found for piece in file.pieces if (found := _class_list(piece, file))}
        arrays = [piece for piece in file.pieces if piece not in lists]
        if not arrays:
            raise UsageError(f"{file.path} holds no arrays.")
        entries = _sorted_into_splits(arrays, by_file or "train")
        says_train |= by_file == "train" or any(map(_names_train, arrays))
        unused += {piece.name for piece in arrays} - {piece.name for *_, piece in entries}
        for split, column, piece in entries:
            own = shards[split].setdefault(file.path, {})
            if own.setdefault(column, piece) is not piece:
                raise UsageError(
                    f"{own[column].name} and {piece.name} in {file.path} would both be the "
                    f"{split} split's {column}. Rename one."
                )
        for piece, found in lists.items():
            for split in {names.without_split(piece.name)[0] or split for split, *_ in entries}:
                if listed.setdefault(split, found) != found:
                    raise UsageError(f"{file.path} lists other classes than earlier shards do.")

    facts = _common_attributes(files)
    splits = {
        split: Split(_joined(found), listed.get(split, ()), _class_values(facts, listed.get(split)))
        for split, found in shards.items()
    }
    notes = [f"{len(files):,} files"] if len(files) > 1 else []
    if unused:
        notes.append(f"in no split: {text.listed(sorted(set(unused)))}")
    return Dataset(
        name,
        splits,
        tuple(notes),
        unsplit=set(splits) == {"train"} and not says_train,
        layout="NHWC" if CLASS_VALUES in facts else None,
        flip=bool(facts[FLIP]) if FLIP in facts else None,
        shift=int(facts[SHIFT]) if SHIFT in facts else None,
        short_side=int(facts[SHORT_SIDE]) if SHORT_SIDE in facts else None,
    )


def _common_attributes(files: list[Catalogue]) -> dict[str, Any]:
    """An attribute on any one file holds for all."""
    facts: dict[str, Any] = {}
    for file in files:
        for name, value in file.attributes.items():
            if facts.setdefault(name, value) != value:
                raise UsageError(f"{file.path} has another {name} than the files before it.")
    return facts


def _class_values(facts: dict[str, Any], class_names: tuple[str, ...] | None) -> tuple[str, ...]:
    if CLASS_VALUES in facts:
        return tuple(json.loads(facts[CLASS_VALUES]))
    # Version 1 of `prepare` always wrote FLIP, and kept the source's labels only as class names.
    if FLIP in facts and class_names and all(name.lstrip("-").isdigit() for name in class_names):
        return names.values_for(class_names)
    return ()


def _names_train(piece: Piece) -> bool:
    return names.without_split(piece.name)[0] == "train"


def _class_list(piece: Piece, file: Catalogue) -> tuple[str, ...]:
    """The class names, if the piece lists them, and does not have one for each sample."""
    if piece.name.lower().rpartition("/")[2] not in names.CLASS_NAMES or not is_text(piece.dtype):
        return ()
    others = [names.without_split(other.name)[1] for other in file.pieces if other is not piece]
    found = tuple(as_text(piece.read(0, piece.shape[0], 0)))
    return found if names.called(names.LABELS, others) and len(set(found)) == len(found) else ()


def _splits_of_files(files: list[Catalogue]) -> list[str | None]:
    """By the words that set each file's path apart from the others'."""
    paths = [names.words(str(file.path.absolute().with_suffix(""))) for file in files]
    shared = functools.reduce(operator.and_, map(Counter, paths))
    splits = [names.split_in(" ".join(Counter(words) - shared)) for words in paths]
    for file, split in zip(files, splits, strict=True):
        says_itself = any(names.without_split(piece.name)[0] for piece in file.pieces)
        if "train" in splits and not split and not says_itself:
            raise UsageError(
                f"other files are named for their split, but {file.path} is not. Give the "
                "training files as --data, and the validation files as --val-data."
            )
    return splits


def _sorted_into_splits(pieces: list[Piece], default: str) -> list[tuple[str, str, Piece]]:
    parsed = [(*names.without_split(piece.name), piece) for piece in pieces]
    unsplit = {name for split, name, _ in parsed if not split}
    named = {split for split, *_ in parsed if split}
    twins = "train" not in named and any(split and name in unsplit for split, name, _ in parsed)
    if max(parsed, key=lambda entry: math.prod(entry[2].shape))[0] and not twins:
        # What is in no split is about the data set as a whole, unless it is the only labels.
        labels = names.called(names.LABELS, [name for _, name, _ in parsed])
        only = next(iter(named)) if len(named) == len(labels) == 1 else None
        placed = [
            (split or (only if name in labels else None), name, x) for split, name, x in parsed
        ]
        return [(split, name, piece) for split, name, piece in placed if split]
    # Beside `images`, `test_images` is another split's, but `test_score` is just a name.
    return [
        (split, name, piece)
        if split and split != default and name in unsplit
        else (default, piece.name.strip("/"), piece)
        for split, name, piece in parsed
    ]


def _joined(shards: dict[Path, dict[str, Piece]]) -> dict[str, Column]:
    columns: dict[str, list[Piece]] = defaultdict(list)
    for pieces in shards.values():
        for name, piece in pieces.items():
            columns[name].append(piece)
    return {name: Stored(name, pieces) for name, pieces in columns.items()}
