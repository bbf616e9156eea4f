"""Every option, stated once, for the command line, config files and `fit`."""

import dataclasses
import enum
import inspect
import math
import tomllib
import typing
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Self

from bspmpi import plugins
from bspmpi.cluster.launcher import DEFAULT_STALL_TIMEOUT
from bspmpi.errors import UsageError, did_you_mean

SPLITS = ("train", "val", "test")
_LARGEST_SEED = 2**32 - 1
_LOADERS = "loader processes a rank (default: 1, or with a GPU its spare cores, up to 8)"
_NOUNS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    Real: "a number",
    str: "text",
    Path: "a path",
    tuple: "a list, such as [1, 2]",
    list: "a list, such as [1, 2]",
    None: "a number, text or a list, so that it can be saved",
}


class Lifetime(enum.Enum):
    FIXED = enum.auto()  # A resume that changes it is refused.
    CHANGEABLE = enum.auto()  # It is saved with the run, and any launch may change it.
    LAUNCH = enum.auto()  # It holds for one launch, and is not saved.


class Scope(enum.Enum):
    """Which ranks must agree on an option."""

    JOB = enum.auto()
    NODE = enum.auto()  # Hosts may keep their copies of a file in different places.
    RANK = enum.auto()


FIXED, CHANGEABLE, LAUNCH = Lifetime
JOB, NODE, RANK = Scope


@dataclass(frozen=True)
class Option:
    """What is known of an option besides its name and its type."""

    group: str  # in --help; empty for a positional argument
    metavar: str
    help: str
    least: float = 1
    most: float = 2**31 - 1
    choices: tuple[str, ...] = ()
    lifetime: Lifetime = FIXED
    scope: Scope = JOB
    files: bool = False  # whether it names files, which move with the project
    code: bool = False  # whether those may be Python files, which are run


def option(default: Any, group: str, metavar: str, text: str, **facts: Any) -> Any:
    metadata = {"option": Option(group, metavar, text, **facts)}
    if default == {}:
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Options:
    given: frozenset[str] = frozenset()  # The other options have defaults, or were inferred.

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        checked = cls.checked(values)
        return cls(frozenset(checked), **checked)

    @classmethod
    def declared(cls) -> dict[str, Option]:
        fields = dataclasses.fields(cls)
        return {field.name: field.metadata["option"] for field in fields if field.metadata}

    @classmethod
    def label(cls, name: str) -> str:
        """As the command line has it, such as --batch-size or MODEL."""
        facts = cls.declared()[name]
        return flag(name) if facts.group else facts.metavar

    @classmethod
    def type_of(cls, name: str) -> Any:
        return plain_type(cls.__dataclass_fields__[name].type)

    @classmethod
    def checked(cls, values: Mapping[str, Any], where: str = "") -> dict[str, Any]:
        """The values under their fields' names and in their types, less any that are None."""
        declared, found = cls.declared(), {}
        for key, value in values.items():
            name = key.replace("-", "_")
            if name not in declared:
                raise UsageError(f"unknown option {key!r}{where}.{did_you_mean(name, declared)}")
            if value is not None:
                label = key + where if where else cls.label(name)
                found[name] = _checked(value, cls.type_of(name), declared[name], label)
        return found

    def stated(self) -> dict[str, Any]:
        """The options that were given."""
        return {name: getattr(self, name) for name in self.given}


@dataclass(frozen=True)
class SourceOptions(Options):
    """How to understand a data set."""

    val_data: Path | None = option(
        None, "data", "PATH", "validation data kept apart from the rest",
        lifetime=CHANGEABLE, scope=NODE, files=True, code=True,
    )  # fmt: skip
    images: str | None = option(None, "data", "NAME", "the array of images, where that is unclear")
    labels: str | None = option(None, "data", "NAME", "the array of labels, where that is unclear")
    layout: str | None = option(None, "data", "AXES", "NHWC, NCHW, CHWN..., where that is unclear")
    arrays: tuple[str, ...] = option((), "data", "NAME", "the arrays to read (default: all)")
    classes: int | None = option(None, "data", "N", "how many (default: the data's)", most=10**7)


@dataclass(frozen=True)
class DataOptions(SourceOptions):
    """Which data set, and how to make batches of it."""

    data: Path | None = option(
        None, "data", "PATH",
        "an HDF5 file, a folder or glob of them, Theano-MPI's folder, or file.py:function "
        "(default: the demo digits)",
        lifetime=CHANGEABLE, scope=NODE, files=True, code=True,
    )  # fmt: skip
    transform: str | None = option(
        None, "data", "FILE.py:NAME", "function(sample, rng, train)", files=True, code=True
    )
    image_size: int | None = option(None, "data", "N", "a side (default: the data's)", most=8192)
    crop: str | None = option(
        None, "data", "", "(default: by the images' sizes)", choices=("pad", "random", "resized")
    )
    flip: bool | None = option(
        None, "data", "", "mirror half the images (default: only if the data asks for it)"
    )
    augment: bool | None = option(
        None, "data", "", "crop training images at random (default: the model's)"
    )
    loaders: int | None = option(
        None, "data", "N", _LOADERS, most=256, lifetime=CHANGEABLE, scope=RANK
    )


@dataclass(frozen=True)
class JobOptions(DataOptions):
    """What training and comparing have in common."""

    model: Any = option(
        None, "", "MODEL", "a zoo name, file.py[:function] or module:function",
        files=True, code=True,
    )  # fmt: skip
    set: dict[str, Any] = option({}, "recipe", "NAME=VALUE", "one of the model's own options")
    batch_size: int | None = option(
        None, "recipe", "N", "samples an update, over all ranks (default: the model's)"
    )
    accumulate: int = option(1, "recipe", "N", "take each batch as N micro-batches, to save memory")
    precision: str = option(
        "float32", "recipe", "", "of products and convolutions; all else stays float32",
        choices=("float32", "bf16"),
    )  # fmt: skip
    fast_forms: bool = option(
        True, "recipe", "", "on CPUs, swap the model's operations for faster forms (default: on)",
        lifetime=CHANGEABLE,
    )  # fmt: skip
    optimizer: str | None = option(
        None, "recipe", "", "with its own usual learning rate (default: the model's)",
        choices=("sgd", "adamw", "lars"),
    )  # fmt: skip
    lr: float | None = option(
        None, "recipe", "X", "peak learning rate (default: the model's)",
        least=0, lifetime=CHANGEABLE,
    )  # fmt: skip
    weight_decay: float | None = option(
        None, "recipe", "X", "excludes biases and norm weights (default: the model's)", least=0
    )
    warmup_steps: int | None = option(
        None, "recipe", "N", "linear (default: 5 epochs, or a fifth of a shorter run)", least=0
    )
    schedule: str | None = option(
        None, "recipe", "", "after the warm-up (default: the model's)",
        choices=("cosine", "step", "constant"),
    )  # fmt: skip
    clip: float | None = option(
        None, "recipe", "X", "largest norm of the mean gradient (default: none)",
        least=1e-30, lifetime=CHANGEABLE,
    )  # fmt: skip
    label_smoothing: float = option(0.0, "recipe", "X", "for a classifier", least=0, most=1)
    sync_bn: bool = option(False, "recipe", "", "batch norm over all ranks' samples")
    seed: int = option(
        0, "recipe", "N", "fixes weights, order and crops", least=0, most=_LARGEST_SEED
    )
    steps: int | None = option(None, "recipe", "N", "length of the run", lifetime=CHANGEABLE)
    sync_every: int | None = option(
        None, "exchange", "N", "steps between exchanges of weights (default: the rule's)"
    )
    stall_timeout: float = option(
        DEFAULT_STALL_TIMEOUT, "exchange", "SECONDS", "longest wait for a peer or a loader",
        least=0.1, most=math.inf, lifetime=CHANGEABLE, scope=RANK,
    )  # fmt: skip

    @property
    def model_name(self) -> str:
        if not isinstance(self.model, str):
            return str(getattr(self.model, "__name__", "model")).strip("<>")
        source, function = plugins.split(self.model)
        return function if function not in ("", "build") else Path(source).name.removesuffix(".py")


_TRUST_CODE = "run code that only the run's folder names, even if it is new to you or has changed"


@dataclass(frozen=True)
class TrainOptions(JobOptions):
    exchange: str = option(
        "cdd", "exchange", "SPEC",
        "a rule with its settings, a transport, or both, as in avg,every=32,delay=4,ring16",
        lifetime=CHANGEABLE, files=True, code=True,
    )  # fmt: skip
    shard_optimizer: bool = option(
        False, "exchange", "", "each rank keeps and updates only a share of the weights",
        lifetime=CHANGEABLE,
    )  # fmt: skip
    epochs: int | None = option(
        None, "recipe", "N", "length of the run, in place of --steps (default: the model's)",
        lifetime=CHANGEABLE,
    )  # fmt: skip
    init: str | None = option(
        None, "recipe", "WEIGHTS",
        "start from a run, a checkpoint, a .safetensors file or a Hugging Face name",
        scope=RANK, files=True,
    )  # fmt: skip
    monitor: str | None = option(
        None, "run", "METRIC[:min|:max]", "picks the best checkpoint (default: accuracy, or loss)",
        lifetime=CHANGEABLE,
    )  # fmt: skip
    stop_at: float | None = option(
        None, "run", "X", "finish once that metric is this good",
        least=-1e30, most=1e30, lifetime=CHANGEABLE,
    )  # fmt: skip
    out: Path | None = option(
        None, "run", "DIR", "run folder (default: a new one under runs/)",
        lifetime=LAUNCH, scope=RANK,
    )  # fmt: skip
    resume: bool = option(
        False, "run", "", "go on from the newest intact checkpoint in --out", lifetime=LAUNCH
    )
    trust_code: bool = option(False, "run", "", _TRUST_CODE, lifetime=LAUNCH)
    log_every: int = option(10, "run", "N", "steps between lines of metrics", lifetime=CHANGEABLE)
    eval_every: int | None = option(
        None, "run", "N", "steps between validations (default: an epoch)", lifetime=CHANGEABLE
    )
    checkpoint_every: int | None = option(
        None, "run", "N", "steps between checkpoints (default: 5 minutes' worth)",
        lifetime=CHANGEABLE,
    )  # fmt: skip
    keep: int = option(
        3, "run", "N", "how many of the newest checkpoints to keep, with the best",
        lifetime=CHANGEABLE,
    )  # fmt: skip
    profile: bool = option(
        False, "run", "", "write a timeline of all ranks and loaders", lifetime=LAUNCH
    )
    tensorboard: bool = option(
        False, "run", "", "also write the metrics as event files", lifetime=CHANGEABLE
    )
    time_limit: str | None = option(
        None, "run", "TIME", "save and stop after so long: seconds, 90m, 12h or H:MM:SS",
        lifetime=LAUNCH,
    )  # fmt: skip
    dry_run: bool | str = option(
        False, "run", "GPU:NODESxGPUS",
        "check and compile, and write no run; with a target such as h100:2x8, for those GPUs, "
        "from one process that needs none",
        lifetime=LAUNCH,
    )  # fmt: skip
    hlo: Path | None = option(
        None, "run", "FILE", "write the step's scheduled program", lifetime=LAUNCH, scope=RANK
    )


@dataclass(frozen=True)
class CompareOptions(JobOptions):
    exchange: tuple[str, ...] = option((), "exchange", "SPEC", "(default: all that can run here)")
    exchange_only: bool = option(False, "comparison", "", "skip the model's compute")
    sizes: tuple[str, ...] = option(
        (), "comparison", "SIZE", "time these payloads, such as 10kB 500MB, not the model's"
    )
    steps: int | None = option(None, "comparison", "N", "train this long, and chart the loss")
    repeats: int = option(9, "comparison", "N", "timings of each strategy")
    json: Path | None = option(
        None, "comparison", "FILE", "(default: in a new folder under runs/)", scope=RANK
    )
    chart: Path | None = option(
        None, "comparison", "FILE", "(default: a PNG beside the JSON)", scope=RANK
    )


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
    jpeg: bool = option(False, "output", "", "keep images as JPEG, uncropped; --size only shrinks")
    hkl: int | None = option(None, "output", "N", "write Theano-MPI's batches, of N images each")
    val_fraction: float | None = option(
        None, "output", "X", "hold out this share of each class for validation",
        least=1e-6, most=0.99,
    )  # fmt: skip
    seed: int = option(0, "output", "N", "fixes which are held out", least=0, most=_LARGEST_SEED)
    overwrite: bool = option(False, "output", "", "replace OUT if it is there")


@dataclass(frozen=True)
class WeightsOptions(Options):
    run: Path | None = option(None, "", "RUN", "a run's folder, or one of its checkpoints")
    best: bool = option(False, "weights", "", "take the best checkpoint, not the newest")


@dataclass(frozen=True)
class ExportOptions(WeightsOptions):
    out: Path | None = option(None, "", "OUT", "the .safetensors file to write")
    torch: bool = option(False, "output", "", "a ResNet in torchvision's names and layout")
    overwrite: bool = option(False, "output", "", "replace OUT if it is there")


@dataclass(frozen=True)
class InferenceOptions(WeightsOptions):
    model: str | None = option(None, "weights", "MODEL", "its code (default: where the run had it)")
    transform: str | None = option(None, "weights", "FILE.py:NAME", "likewise, for its transform")
    trust_code: bool = option(False, "weights", "", _TRUST_CODE)
    split: str | None = option(
        None, "data", "", "(default: val, or else test, or else all the data)", choices=SPLITS
    )
    images: str | None = option(None, "data", "NAME", "the array of images, where that is unclear")
    layout: str | None = option(None, "data", "AXES", "NHWC, NCHW, CHWN..., where that is unclear")
    batch_size: int | None = option(
        None, "data", "N", "over all ranks (default: a rank's as in training)"
    )
    loaders: int | None = option(None, "data", "N", _LOADERS, most=256)
    json: Path | None = option(None, "output", "FILE", "also write the results there")


@dataclass(frozen=True)
class EvaluateOptions(InferenceOptions):
    data: Path | None = option(None, "data", "PATH", "other data (default: the run's own)")
    labels: str | None = option(None, "data", "NAME", "the array of labels, where that is unclear")


@dataclass(frozen=True)
class PredictOptions(InferenceOptions):
    files: tuple[str, ...] = option((), "", "FILES", "images, folders of them, or HDF5 files")
    top: int = option(3, "output", "N", "classes to show for each image")


@dataclass(frozen=True)
class ReportOptions(Options):
    runs: tuple[str, ...] = option((), "", "RUN", "a run's folder")
    out: Path | None = option(None, "output", "FILE", "(default: report.html in the first RUN)")
    tensorboard: bool = option(False, "output", "", "also write each run's event files")


@dataclass(frozen=True)
class DoctorOptions(Options):
    stall_timeout: float = option(
        60.0, "checks", "SECONDS", "longest wait for a peer", least=0.1, most=math.inf
    )


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. `epochs` and `steps` are two ways to say one thing."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if "epochs" in layer and "steps" in layer:
            raise UsageError("--epochs and --steps both set the length of the run. Give one.")
        if "epochs" in layer or "steps" in layer:
            merged.pop("epochs", None)
            merged.pop("steps", None)
        settings = merged.get("set", {}) | layer.get("set", {})
        merged.update(layer, set=settings)
    return merged


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read the config file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML in UTF-8: {error}.") from None


def start_up_timeout(config: str | Path | None, given: Mapping[str, Any]) -> float | None:
    """`--stall-timeout`, as far as one rank can tell. Any fault is raised once all have joined."""
    with suppress(UsageError):
        layers = [given]
        if config and Path(config).is_file():
            layers.append(read_toml(Path(config)))
        for layer in layers:
            value = layer.get("stall_timeout", layer.get("stall-timeout"))
            if value is not None:
                # Starting Python from a network disk can take this long.
                return max(JobOptions.of({"stall_timeout": value}).stall_timeout, 5)
    return None


def plain_type(annotation: Any) -> Any:
    """`int` for `int | None`, and `tuple` for `tuple[str, ...]`."""
    members = typing.get_args(annotation)
    if len(members) == 2 and type(None) in members:
        (annotation,) = set(members) - {type(None)}
    return typing.get_origin(annotation) or annotation


def type_of_parameter(parameter: inspect.Parameter | None) -> Any:
    if not parameter:
        return None
    annotated = plain_type(parameter.annotation)
    if annotated in (bool, int, float, str, tuple, list):
        return annotated
    # A default of 0 says no more than that the value is a number.
    if type(parameter.default) is int and parameter.default == 0:
        return Real
    return type(parameter.default) if not isinstance(parameter.default, Path) else None


def coerced(value: Any, kind: Any, label: str) -> Any:
    """An option's or a `--set`'s value in its type. One of unknown type is read as TOML."""
    kind = kind if kind in _NOUNS else None
    found = value
    if kind in (int, float) and not isinstance(value, bool):
        with suppress(ValueError):
            return kind(str(value))
    elif kind in (str, Path):
        if isinstance(value, str | Path | int | float) and (str(value) or kind is str):
            return str(value) if kind is str else Path(str(value)).expanduser()
    elif isinstance(value, str):
        found = _parsed(value, kind in (tuple, list))
    if kind in (tuple, list) and isinstance(found, tuple | list) and _can_be_saved(found):
        return kind(found)
    if kind in (None, bool, Real) and _can_be_saved(found) and isinstance(found, kind or object):
        return found
    raise UsageError(f"{label} must be {_NOUNS[kind]}, not {_brief(value)}.")


def _parsed(text: str, is_list: bool) -> Any:
    spellings = [text, text.lower(), f"[{text}]"] if is_list else [text, text.lower()]
    for spelling in spellings:
        with suppress(tomllib.TOMLDecodeError):
            value = tomllib.loads(f"value = {spelling}")["value"]
            return value if _can_be_saved(value) else text
    return text


def _can_be_saved(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_can_be_saved, value))
    return isinstance(value, bool | int | float | str)


def _brief(value: Any) -> str:
    """A data set that was passed by mistake is never printed whole."""
    if isinstance(value, str | int | float):
        return repr(value)
    return f"a {type(value).__name__}"


def _checked(value: Any, kind: Any, facts: Option, label: str) -> Any:
    if kind is Any:
        return str(value) if isinstance(value, Path) else value
    if kind is dict:
        return _table(value, label)
    if kind is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(coerced(item, str, label) for item in items)
    found = coerced(value, kind, label)
    if facts.choices and found not in facts.choices:
        raise UsageError(f"{label} must be one of {', '.join(facts.choices)}, not {value!r}.")
    if kind in (int, float) and not facts.least <= found <= facts.most:
        bound = f"at most {facts.most:,}" if found > facts.most else f"at least {facts.least:g}"
        raise UsageError(f"{label} must be {_NOUNS[kind]}, {bound}, not {value!r}.")
    return found


def _table(value: Any, label: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        texts = [value] if isinstance(value, str) else value
        if not isinstance(texts, list | tuple) or not all("=" in str(text) for text in texts):
            raise UsageError(f"{label} takes NAME=VALUE, not {value!r}.")
        value = dict(str(text).split("=", 1) for text in texts)
    return {name.strip().replace("-", "_"): item for name, item in value.items()}
