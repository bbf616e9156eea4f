"""Sorts the arrays of one or more files into splits of columns, by their names."""

import functools
import glob
import json
import math
import operator
import shlex
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bspmpi import text
from bspmpi.errors import UsageError
from bspmpi.loaders import names
from bspmpi.loaders.dataset import Column, Dataset, Piece, Split, Stored, as_text, is_text

# Attributes of a file.
FLIP, SHIFT, SHORT_SIDE = "bspmpi_flip", "bspmpi_shift", "bspmpi_short_side"
CLASS_VALUES = "bspmpi_class_values"
ATTRIBUTES = (FLIP, SHIFT, SHORT_SIDE, CLASS_VALUES)
_TRUTHS = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}


@dataclass(frozen=True)
class Catalogue:
    path: Path
    pieces: list[Piece]
    attributes: dict[str, Any] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    linked: set[Path] = field(default_factory=set)  # other files that it draws on


def gather(name: str, files: list[Catalogue], given: Path | None = None) -> Dataset:
    """Arrays whose names, files and folders all leave their split open are training data.

    `given` is the file, folder or pattern that the user named them by.
    """
    if given and not given.is_file():
        _refuse_missing_shards([file.path for file in files])
    shards: dict[str, dict[Path, dict[str, Piece]]] = defaultdict(dict)
    listed: dict[str, tuple[str, ...]] = {}
    unused = [name for file in files for name in file.unused]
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

    if given and given.is_dir():
        _refuse_unlike_files(given, shards, files)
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
        shift=facts.get(SHIFT),
        short_side=facts.get(SHORT_SIDE),
        opened=frozenset(path for file in files for path in (file.path, *file.linked)),
    )


def _refuse_missing_shards(paths: list[Path]) -> None:
    """Among files that are named like `train-00002-of-00004`. A pattern may pick just some."""
    matches = ((path.parent, names.SHARD_OF.search(path.name)) for path in paths)
    series = {(folder, x.string[: x.start()], int(x[2])): x for folder, x in matches if x}
    for (folder, start, total), example in series.items():
        others = map(names.SHARD_OF.search, (x.name for x in folder.glob(f"{glob.escape(start)}*")))
        found = {int(x[1]) for x in others if x and x.start() == len(start) and int(x[2]) == total}
        first = int(0 not in found and total in found)
        if len(found) < total:
            number = next(k for k in range(first, first + total) if k not in found)
            name = f"{start}{number:0{len(example[1])}}{example.string[example.end(1) :]}"
            raise UsageError(
                f"{folder / name} is missing: there are {len(found):,} of the {total:,} shards. "
                "Fetch the rest, or take the total out of the names of those that are there."
            )


def _refuse_unlike_files(
    folder: Path, shards: dict[str, dict[Path, dict[str, Piece]]], files: list[Catalogue]
) -> None:
    """A file that just lies beside another may be held-out data, or an old copy."""
    for by_file in shards.values():
        firsts: dict[str, tuple[Path, str]] = {}
        for path, pieces in by_file.items():
            series = names.series_of(path)
            for column in pieces:
                first, its_series = firsts.setdefault(column, (path, series))
                if series != its_series:
                    raise UsageError(
                        f"{first} and {path} both hold {column}, but are not one numbered series, "
                        "so one may be held out or out of date. Name the training file instead of "
                        "the folder, and any validation file with --val-data. To join them all, "
                        f"name them with the pattern {_pattern_for(folder, files)}"
                    )


def _pattern_for(folder: Path, files: list[Catalogue]) -> str:
    suffixes = {file.path.suffix for file in files}
    initials = "".join(sorted({suffix[1] for suffix in suffixes}))
    ending = suffixes.pop() if len(suffixes) == 1 else f".[{initials}]*"
    below = "*" if all(file.path.parent == folder for file in files) else "**/*"
    return shlex.quote(f"{glob.escape(str(folder))}/{below}{ending}")


def _common_attributes(files: list[Catalogue]) -> dict[str, Any]:
    """An attribute on any one file holds for all."""
    facts: dict[str, Any] = {}
    for file in files:
        for name, stored in file.attributes.items():
            value = _attribute(name, stored, file.path)
            if facts.setdefault(name, value) != value:
                raise UsageError(f"{file.path} has another {name} than the files before it.")
    return facts


def _attribute(name: str, stored: Any, path: Path) -> int | tuple[str, ...]:
    """Tools store one value in many ways: as text, as a float, or as an array of one."""
    texts = as_text(np.asarray(stored))
    with suppress(ValueError):
        (value,) = texts
        if name == CLASS_VALUES:
            if isinstance(values := json.loads(value), list):
                return tuple(str(int(str(x))) for x in values)
        elif name == FLIP:
            if (truth := float(_TRUTHS.get(value.strip().lower(), value))) in (0, 1):
                return int(truth)
        elif float(value).is_integer() and float(value) >= 0:
            return int(float(value))
    wanted = {FLIP: "True or False", CLASS_VALUES: "a JSON list of whole numbers"}
    raise UsageError(
        f"the attribute {name} of {path} is {text.listed(texts) or 'empty'}. "
        f"Set it to {wanted.get(name, 'a number of pixels')}, or delete it."
    )


def _class_values(facts: dict[str, Any], class_names: tuple[str, ...] | None) -> tuple[str, ...]:
    if CLASS_VALUES in facts:
        return tuple(facts[CLASS_VALUES])
    # Version 1 of `prepare` always wrote FLIP, and kept the source's labels only as class names.
    if FLIP in facts and class_names and all(name.lstrip("-").isdigit() for name in class_names):
        return names.values_for(class_names)
    return ()


def _names_train(piece: Piece) -> bool:
    return names.without_split(piece.name)[0] == "train"


def _class_list(piece: Piece, file: Catalogue) -> tuple[str, ...]:
    """The class names, if the piece lists them, and does not have one for each sample."""
    if not _may_list_classes(piece):
        return ()
    others = (other for other in file.pieces if not _may_list_classes(other))
    labels = [x for x in others if names.called(names.LABELS, [names.without_split(x.name)[1]])]
    if not labels:
        return ()
    found = tuple(as_text(piece.read(0, piece.shape[0], 0)))
    is_one_a_sample = any(len(found) == max(other.shape) for other in labels)
    return () if is_one_a_sample and len(set(found)) < len(found) else found


def _may_list_classes(piece: Piece) -> bool:
    return piece.name.lower().rpartition("/")[2] in names.CLASS_NAMES and is_text(piece.dtype)


def _splits_of_files(files: list[Catalogue]) -> list[str | None]:
    """By the words that set each file's path apart from the others'."""
    paths = [names.words(str(file.path.absolute().with_suffix(""))) for file in files]
    shared = functools.reduce(operator.and_, map(Counter, paths))
    splits = [names.split_in(" ".join(Counter(words) - shared)) for words in paths]
    for file, split in zip(files, splits, strict=True):
        says_itself = any(names.without_split(piece.name)[0] for piece in file.pieces)
        if "train" in splits and not split and not says_itself:
            raise UsageError(
                f"other files are named for their split, but {file.path} is not. Name the "
                "training files instead, and the validation files with --val-data."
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
