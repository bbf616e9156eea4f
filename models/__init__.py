"""The zoo. Each entry is an ordinary plug-in: a function from `DataInfo` to a `Model`."""

ZOO = {
    "resnet50": "bspmpi.models.resnet:resnet50",
}
