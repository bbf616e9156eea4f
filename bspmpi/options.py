"""Every option, stated once, for the command line, config files and `fit`."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bspmpi import plugins
from bspmpi.cluster.launcher import DEFAULT_STALL_TIMEOUT
from bspmpi.errors import UsageError
from bspmpi.settings import Options, option, read_config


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
    augment: bool | None = option(
        None, "data", None, "crop and flip training images at random (default: the model's)"
    )
    loaders: int = option(1, "data", "N", "loader processes a rank", most=256)


@dataclass(frozen=True)
class JobOptions(DataOptions):
    """What training and comparing have in common."""

    model: Any = option(None, "", "MODEL", "a zoo name, file.py[:function] or module:function")
    set: dict[str, Any] = option({}, "recipe", "NAME=VALUE", "one of the model's own options")
    batch_size: int | None = option(
        None, "recipe", "N", "samples an update, over all ranks (default: the model's)"
    )
    accumulate: int = option(1, "recipe", "N", "take each batch in N pieces, to save memory")
    precision: str = option(
        "float32",
        "recipe",
        None,
        "of the arithmetic; weights stay float32",
        choices=("float32", "bf16"),
    )
    optimizer: str | None = option(
        None,
        "recipe",
        None,
        "with its own usual rate (default: the model's)",
        choices=("sgd", "adamw", "lars"),
    )
    weight_decay: float | None = option(
        None, "recipe", "X", "spares vectors (default: the model's)", least=0
    )
    schedule: str | None = option(
        None,
        "recipe",
        None,
        "after warm-up (default: the model's)",
        choices=("cosine", "step", "constant"),
    )
    clip: float | None = option(
        None, "recipe", "X", "largest norm of the mean gradient (default: none)", 1e-30
    )
    label_smoothing: float = option(0.0, "recipe", "X", "for a classifier", 0, 1)
    sync_bn: bool = option(False, "recipe", None, "batch norm over all ranks' samples")
    lr: float | None = option(
        None, "recipe", "X", "peak rate (default: the model's, scaled with the batch)", least=0
    )
    warmup_steps: int | None = option(
        None, "recipe", "N", "linear (default: 5 epochs, or a fifth of a shorter run)", least=0
    )
    seed: int = option(0, "recipe", "N", "fixes weights, order and crops", 0, 2**32 - 1)
    sync_every: int | None = option(
        None, "exchange", "N", "steps between exchanges of weights (default: the rule's)"
    )
    stall_timeout: float = option(
        DEFAULT_STALL_TIMEOUT,
        "exchange",
        "SECONDS",
        "longest wait for a peer or a loader",
        0.1,
        math.inf,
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
    init: str | None = option(
        None, "recipe", "WEIGHTS",
        "start from a run, a checkpoint, a .safetensors file or a Hugging Face name",
    )  # fmt: skip
    monitor: str | None = option(
        None, "run", "METRIC[:min|:max]", "picks the best checkpoint (default: accuracy, or loss)"
    )
    stop_at: float | None = option(
        None, "run", "X", "finish once that metric is this good", -1e30, 1e30
    )
    out: Path | None = option(None, "run", "DIR", "run folder (default: a new one under runs/)")
    resume: bool = option(False, "run", None, "go on from the newest whole checkpoint in --out")
    log_every: int = option(10, "run", "N", "steps between lines of metrics")
    eval_every: int | None = option(
        None, "run", "N", "steps between validations (default: an epoch)"
    )
    checkpoint_every: int | None = option(
        None, "run", "N", "steps between checkpoints (default: 5 minutes' worth)"
    )
    keep: int = option(3, "run", "N", "how many of the newest checkpoints to keep, with the best")
    profile: bool = option(False, "run", None, "write a timeline of all ranks and loaders")
    tensorboard: bool = option(False, "run", None, "also write the metrics as event files")
    time_limit: str | None = option(
        None, "run", "TIME", "save and stop after so long: seconds, 90m, 12h or H:MM:SS"
    )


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


@dataclass(frozen=True)
class RunOptions(Options):
    """Names the weights to use."""

    run: Path | None = option(None, "", "RUN", "a run's folder, or one of its checkpoints")
    best: bool = option(False, "weights", None, "take the best checkpoint, not the newest")


@dataclass(frozen=True)
class ExportOptions(RunOptions):
    out: Path | None = option(None, "", "OUT", "the .safetensors file to write")
    torch: bool = option(False, "output", None, "a ResNet in torchvision's names and layout")
    overwrite: bool = option(False, "output", None, "replace OUT if it is there")


@dataclass(frozen=True)
class InferenceOptions(RunOptions):
    model: str | None = option(None, "weights", "MODEL", "its code (default: where the run had it)")
    transform: str | None = option(None, "weights", "FILE.py:NAME", "likewise, for its transform")
    images: str | None = option(None, "data", "NAME", "the array of images, where that is unclear")
    layout: str | None = option(None, "data", "AXES", "NHWC, NCHW, CHWN..., where that is unclear")
    batch_size: int | None = option(
        None, "data", "N", "over all ranks (default: a rank's as in training)"
    )
    loaders: int = option(1, "data", "N", "loader processes a rank", most=256)
    json: Path | None = option(None, "output", "FILE", "also write the results there")


@dataclass(frozen=True)
class EvaluateOptions(InferenceOptions):
    data: Path | None = option(
        None, "data", "PATH",
        "its validation split, or all of it if it has none (default: the run's validation data)",
    )  # fmt: skip
    labels: str | None = option(None, "data", "NAME", "the array of labels, where that is unclear")


@dataclass(frozen=True)
class PredictOptions(InferenceOptions):
    files: tuple[str, ...] = option((), "", "FILES", "images, folders of them, or HDF5 files")
    top: int = option(3, "output", "N", "classes to show for each image")


@dataclass(frozen=True)
class ReportOptions(Options):
    runs: tuple[str, ...] = option((), "", "RUN", "a run's folder")
    out: Path | None = option(None, "output", "FILE", "(default: report.html in the first RUN)")
    tensorboard: bool = option(False, "output", None, "also write each run's event files")


@dataclass(frozen=True)
class DoctorOptions(Options):
    stall_timeout: float = option(
        60.0, "checks", "SECONDS", "longest wait for a peer", 0.1, math.inf
    )


def start_up_timeout(config: str | Path | None, given: Mapping[str, Any]) -> float | None:
    """`--stall-timeout`, as far as one rank can tell. Any fault is raised once all have joined."""
    with suppress(UsageError):
        layers = (
            [given, read_config(Path(config))] if config and Path(config).is_file() else [given]
        )
        for key, value in (item for layer in layers for item in layer.items()):
            if key.replace("-", "_") == "stall_timeout" and value is not None:
                # Starting Python from a network disk can take this long.
                return max(float(JobOptions.checked({key: value})["stall_timeout"]), 5)
    return None
