"""What people call their splits, images, labels and classes."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_SPLITS = {
    "train": ("train", "training", "trn", "tr"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval", "evaluation"),
    "test": ("test", "testing", "tst", "te", "t10k"),
}
_SPLIT_OF = {word: split for split, words in _SPLITS.items() for word in words}
IMAGES = {"image", "img", "x", "data", "input", "feature", "pixel", "picture", "photo", "sample"}
LABELS = {"label", "lbl", "y", "target", "class", "classe", "category", "categorie", "gt", "output"}
CLASS_NAMES = {"classes", "class_names", "classnames", "list_classes", "label_names", "categories"}

_WORD = re.compile(r"t10k|[A-Z]{2,}(?![a-z])|[A-Z]?[a-z]+|[A-Z]|\d+|[^\W\d_]+")
_ROLE = rf"(?:{'|'.join(sorted(IMAGES | LABELS))})s?|set"
_SPLIT = "|".join(_SPLIT_OF)
_GLUED = re.compile(rf"({_ROLE})({_SPLIT})|({_SPLIT})({_ROLE})", re.IGNORECASE)
SHARD_OF = re.compile(r"([0-9]+)[-_ .]?of[-_ .]?([0-9]+)", re.IGNORECASE)
_NUMBER = re.compile(r"(?<![a-z])(v|ver|version|of)[-_ .]?[0-9]+|[0-9]+", re.IGNORECASE)


def words(name: str) -> list[str]:
    """`trainX`, `X_train` and `xtrain` are each two words."""
    found: list[str] = []
    for word in _WORD.findall(name):
        glued = _GLUED.fullmatch(word)
        found += filter(None, glued.groups()) if glued else [word]
    return found


def split_in(name: str) -> str | None:
    splits = {_SPLIT_OF.get(word.lower()) for word in words(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def without_split(path: str) -> tuple[str | None, str]:
    """The split that an array's path names, and its name within that split."""
    parts = path.strip("/").split("/")
    for index, part in enumerate(parts):
        if split := split_in(part):
            rest = [word for word in words(part) if word.lower() not in (*_SPLIT_OF, "set")]
            is_group = index < len(parts) - 1
            # `train_data/x` is `x`, but `train_2/x` and `train_1/x` are not the same.
            kept = [] if is_group and all(map(str.isalpha, rest)) else rest
            name = "/".join(filter(None, [*parts[:index], "_".join(kept), *parts[index + 1 :]]))
            return split, name or "data"
    return None, "/".join(parts)


def called(role: set[str], names: Iterable[str]) -> list[str]:
    """The names that are just such a word or, failing those, that have one in them."""
    singular = {
        name: [word.lower().removesuffix("s") or word for word in words(name.rpartition("/")[2])]
        for name in names
    }
    role = {word.removesuffix("s") for word in role}
    plain = [name for name, parts in singular.items() if len(parts) == 1 and parts[0] in role]
    return plain or [name for name, parts in singular.items() if role.intersection(parts)]


def naturally(text: object) -> list[int | str]:
    """A sort key under which 10000 comes after 9999."""
    parts = re.split(r"([0-9]+)", str(text))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def series_of(path: Path) -> str:
    """What the files of a numbered series share. A version or a total is no shard's number."""
    stem = _NUMBER.sub(lambda number: number[0] if number[1] else "#", str(path.with_suffix("")))
    return stem + path.suffix


def values_for(names: Sequence[str]) -> tuple[str, ...]:
    """The stored values that stand for classes which have only names: numerals are themselves."""
    try:
        values = tuple(str(int(name)) for name in names)
    except ValueError:
        values = ()
    if len(set(values)) == len(names):
        return values
    return tuple(map(str, range(len(names))))
