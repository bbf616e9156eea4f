"""Every option, stated once, for the command line, config files and `fit`."""

import dataclasses
import math
import tomllib
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from bspmpi import plugins
from bspmpi.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from bspmpi.cluster.world import Cluster

Kind = TypeVar("Kind", bound="Options")


def option(
    default: Any,
    group: str,
    metavar: str | None,
    text: str,
    least: float = 1,
    most: float = 2**31 - 1,
) -> Any:
    facts = {"group": group, "metavar": metavar, "help": text, "least": least, "most": most}
    return dataclasses.field(default=default, metadata=facts)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Options:
    @classmethod
    def checked(cls, values: Mapping[str, Any], where: str = "") -> dict[str, Any]:
        """The values under their fields' names and in their types, less any that are None."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        found = {}
        for key, value in values.items():
            name = key.replace("-", "_")
            if name not in fields:
                raise UsageError(f"unknown option {key!r}{where}.{did_you_mean(name, fields)}")
            if value is not None:
                found[name] = _converted(
                    value, fields[name], (key + where) if where else flag(name)
                )
        return found

    def plain(self) -> dict[str, Any]:
        """The options that are set, as TOML and JSON can hold them, with absolute paths."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {
            name: str(value.absolute()) if isinstance(value, Path) else value
            for name, value in values.items()
            if isinstance(value, Path | str | int | float | tuple) and value != ()
        }

    def only(self, kind: type[Kind]) -> Kind:
        return kind(**{field.name: getattr(self, field.name) for field in dataclasses.fields(kind)})


@dataclass(frozen=True)
class SourceOptions(Options):
    """How to understand a data set."""

    data: Path | None = option(
        None, "data", "PATH",
        "an HDF5 file, a folder or glob of them, Theano-MPI's folder, or file.py:function "
        "(default: the demo digits)",
    )  # fmt: skip
    val_data: Path | None = option(None, "data", "PATH", "validation data kept apart from the rest")
    images: str | None = option(None, "data", "NAME", "the array of images, where that is unclear")
    labels: str | None = option(None, "data", "NAME", "the array of labels, where that is unclear")
    layout: str | None = option(None, "data", "AXES", "NHWC, NCHW, CHWN..., where that is unclear")
    arrays: tuple[str, ...] = option(
        (), "data", "NAME", "the arrays for a plain Model (default: all)"
    )
    classes: int | None = option(None, "data", "N", "how many (default: the data's)", most=10**7)


@dataclass(frozen=True)
class DataOptions(SourceOptions):
    """How to make batches of it."""

    transform: str | None = option(None, "data", "FILE.py:NAME", "function(sample, rng, train)")
    image_size: int | None = option(None, "data", "N", "a side (default: the data's)", most=8192)
    crop: str | None = option(
        None, "data", "KIND", "pad, random or resized (default: by the sizes)"
    )
    flip: bool | None = option(
        None, "data", None, "mirror half the images (default: on, but for digits)"
    )
    augment: bool = option(True, "data", None, "crop and flip training images at random")
    loaders: int = option(1, "data", "N", "loader processes a rank", most=256)


@dataclass(frozen=True)
class JobOptions(DataOptions):
    """What training and comparing have in common."""

    model: Any = option(None, "", "MODEL", "a zoo name, file.py[:function] or module:function")
    batch_size: int | None = option(None, "recipe", "N", "over all ranks (default: the model's)")
    lr: float | None = option(
        None, "recipe", "X", "peak rate (default: the model's, scaled with the batch)", least=0
    )
    warmup_steps: int | None = option(
        None, "recipe", "N", "(default: 5 epochs, or a fifth of a shorter run)", least=0
    )
    seed: int = option(0, "recipe", "N", "fixes weights, order and crops", 0, 2**32 - 1)
    sync_every: int | None = option(
        None, "exchange", "N", "steps between exchanges of weights (default: the rule's)"
    )
    stall_timeout: float = option(
        600.0, "exchange", "SECONDS", "longest wait for a peer or a loader", 0.1, math.inf
    )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        options = cls(**cls.checked(values))
        if options.model is None and not values.get("sizes"):
            raise UsageError("name a MODEL: resnet50, say, or path/to/file.py. See --help.")
        return options

    @property
    def model_name(self) -> str:
        if not isinstance(self.model, str):
            return str(getattr(self.model, "__name__", "model")).strip("<>")
        source, function = plugins.split(self.model)
        return function if function not in ("", "build") else Path(source).name.removesuffix(".py")


@dataclass(frozen=True)
class TrainOptions(JobOptions):
    exchange: str = option("cdd", "exchange", "SPEC", "a rule, a transport, or rule,transport")
    epochs: int | None = option(None, "recipe", "N", "length of the run (default: the model's)")
    steps: int | None = option(None, "recipe", "N", "length of the run, in place of --epochs")
    out: Path | None = option(None, "run", "DIR", "run folder (default: a new one under runs/)")
    resume: bool = option(False, "run", None, "go on from the newest whole checkpoint in --out")
    log_every: int = option(10, "run", "N", "steps between lines of metrics")
    eval_every: int | None = option(None, "run", "N", "steps (default: after each epoch)")
    checkpoint_every: int | None = option(None, "run", "N", "steps (default: every 5 minutes)")
    keep: int = option(3, "run", "N", "how many of the newest checkpoints to keep")


@dataclass(frozen=True)
class CompareOptions(JobOptions):
    exchange: tuple[str, ...] = option((), "exchange", "SPEC", "(default: all that can run here)")
    exchange_only: bool = option(False, "comparison", None, "skip the model's compute")
    sizes: tuple[str, ...] = option(
        (), "comparison", "SIZE", "time these payloads, such as 10kB 500MB, not the model's"
    )
    steps: int | None = option(None, "comparison", "N", "train this long, and chart the loss")
    repeats: int = option(9, "comparison", "N", "timings of each strategy")
    json: Path | None = option(None, "comparison", "FILE", "(default: in a new folder under runs/)")
    chart: Path | None = option(None, "comparison", "FILE", "(default: a PNG beside the JSON)")


@dataclass(frozen=True)
class InspectOptions(DataOptions):
    path: Path | None = option(None, "", "DATA", "anything that --data reads")
    png: Path = option(Path("samples.png"), "output", "FILE", "(default: samples.png)")


@dataclass(frozen=True)
class PrepareOptions(SourceOptions):
    source: Path | None = option(
        None, "", "SOURCE",
        "a folder of images with a folder a class, of IDX files or of CIFAR's binary batches; "
        "an .npz file; or anything that --data reads",
    )  # fmt: skip
    out: Path | None = option(None, "", "OUT", "the HDF5 file to write, or with --hkl the folder")
    size: int | None = option(
        None, "output", "N", "scale the short side to N, and crop the centre square", most=8192
    )
    jpeg: bool = option(
        False, "output", None, "keep images as JPEG, uncropped; --size only shrinks"
    )
    hkl: int | None = option(None, "output", "N", "write Theano-MPI's batches, of N images each")
    val_fraction: float | None = option(
        None, "output", "X", "hold out this share of each class for validation", 1e-6, 0.99
    )
    seed: int = option(0, "output", "N", "fixes which are held out", 0, 2**32 - 1)
    overwrite: bool = option(False, "output", None, "replace OUT if it is there")


def stated(
    kind: type[Options], cluster: "Cluster", config: str | Path | None, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The options given, over those of the config file, which only rank 0 need see."""
    values = cluster.from_first(lambda: _read_config(Path(config))) if config else {}
    return layered(kind.checked(values, f" in {config}"), kind.checked(given))


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. `epochs` and `steps` are two ways to say one thing."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if "epochs" in layer and "steps" in layer:
            raise UsageError("--epochs and --steps both set the length of the run. Give one.")
        if "epochs" in layer or "steps" in layer:
            merged = {key: value for key, value in merged.items() if key not in ("epochs", "steps")}
        merged.update(layer)
    return merged


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read the config file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML in UTF-8: {error}.") from None


def kind_of(field: "dataclasses.Field[Any]") -> Any:
    """`int` for `int | None`, and `tuple` for `tuple[str, ...]`."""
    if typing.get_origin(field.type) is tuple:
        return tuple
    return (typing.get_args(field.type) or (field.type,))[0]


def _converted(value: Any, field: "dataclasses.Field[Any]", label: str) -> Any:
    kind = kind_of(field)
    if kind in (int, float):
        return _number(value, kind, field.metadata["least"], field.metadata["most"], label)
    if kind is Path and isinstance(value, str | Path) and str(value):
        return Path(value).expanduser()
    if kind is tuple and isinstance(value, str | list | tuple):
        return (value,) if isinstance(value, str) else tuple(map(str, value))
    if kind is Any or isinstance(value, kind):
        return value
    wanted = "true or false" if kind is bool else "a path" if kind is Path else "text"
    raise UsageError(f"{label} must be {wanted}, not {value!r}.")


def _number(value: Any, kind: Any, least: float, most: float, label: str) -> Any:
    try:
        number = kind(str(value))
    except ValueError:
        number = math.nan
    if not least <= number <= most:
        noun = "a whole number" if kind is int else "a number"
        bound = f"at most {most:,}" if number > most else f"at least {least:g}"
        raise UsageError(f"{label} must be {noun}, {bound}, not {value!r}.")
    return number
