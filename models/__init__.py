"""The zoo. Each entry is an ordinary plug-in: a function from `DataInfo` to a `Model`."""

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
