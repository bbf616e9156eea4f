"""The zoo. Each entry is an ordinary plug-in: a function from `DataInfo` to a `Model`."""

import inspect

from bspmpi import plugins
from bspmpi.errors import UsageError
from bspmpi.options import Options

_FILES = {
    "resnet": ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "wide-resnet"),
    "convnets": ("googlenet", "alexnet", "vgg16", "lenet"),
    "mlp": ("mlp",),
    "lstm": ("lstm",),
    "gan": ("wgan", "lsgan"),
}
ZOO = {
    name: f"bspmpi.models.{file}:{name.replace('-', '_')}"
    for file, names in _FILES.items()
    for name in names
}


def check_settings(dropout: float = 0.0, **counts: int) -> None:
    if not 0 <= dropout < 1:
        raise UsageError(f"--set dropout must be at least 0 and under 1, not {dropout}.")
    for name, count in counts.items():
        least = 0 if name == "depth" else 1
        if count < least:
            raise UsageError(f"--set {name} must be at least {least}, not {count}.")


def list_zoo(_: Options) -> None:
    """The `models` command."""
    for name, reference in ZOO.items():
        build = plugins.load(reference)
        settings = list(inspect.signature(build).parameters.values())[1:]
        defaults = " ".join(f"{x.name}={x.default}" for x in settings)
        print(f"{name:12} {inspect.getdoc(build)}" + (f" [{defaults}]" if settings else ""))
    print("\nTrain one with: python -m bspmpi.train NAME [--set OPTION=VALUE]")
