"""A data set as it was found: splits of named columns, with no meaning given to any."""

from dataclasses import dataclass

from bspmpi.loaders.columns import Column

Split = dict[str, Column]


@dataclass(frozen=True)
class Dataset:
    name: str
    train: Split
    val: Split  # empty if there is none
    notes: tuple[str, ...] = ()  # what was taken for what, where that is not plain
    class_names: tuple[str, ...] = ()
    val_class_names: tuple[str, ...] = ()  # where validation has a list of its own
    layout: str | None = None  # of the images, where the format fixes it
    flip: bool = True  # whether a mirrored image keeps its label
    shift: int | None = None  # the most pixels that an image may be moved by
    short_side: int | None = None  # that `prepare` shrank JPEGs to
    demo: bool = False
    random: bool = False  # whether reading a sample may draw random numbers

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, **({"val": self.val} if self.val else {})}

    def contents(self) -> str:
        return "; ".join(map(str, self.train.values()))
