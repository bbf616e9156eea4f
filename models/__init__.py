"""The zoo. Each entry is an ordinary plug-in: a function from `DataInfo` to a `Model`."""

from bspmpi.errors import UsageError

_FILES = {
    "resnet": ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152"),
    "wide_resnet": ("wide-resnet",),
    "googlenet": ("googlenet",),
    "convnets": ("alexnet", "vgg16", "lenet"),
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
