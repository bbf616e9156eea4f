"""The zoo's ResNets in torchvision's and timm's names and layout, and back."""

import re

import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders.columns import Array

_LAYER = r"(?:conv|bn)1|fc|layer\d_\d+/(?:(?:conv|bn)[123]|shortcut|shortcut_bn)"
_LEAVES = {
    "params/kernel": "weight",
    "params/scale": "weight",
    "params/bias": "bias",
    "model_state/batch_stats/mean": "running_mean",
    "model_state/batch_stats/var": "running_var",
}
_SHORTCUTS = {"shortcut_bn": "downsample.1", "shortcut": "downsample.0"}
_COUNTER = "num_batches_tracked"


def to_torch(arrays: dict[str, Array]) -> dict[str, Array]:
    named = {}
    for name, array in arrays.items():
        match = re.fullmatch(rf"(params|model_state/batch_stats)/({_LAYER})/(\w+)", name)
        if not match or not (leaf := _LEAVES.get(f"{match[1]}/{match[3]}")):
            raise UsageError(f"only the zoo's ResNets have torchvision names, and {name} has none.")
        layer = match[2]
        for ours, theirs in _SHORTCUTS.items():
            layer = layer.replace(ours, theirs)
        layer = re.sub("[_/]", ".", layer)
        named[f"{layer}.{leaf}"] = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
        if leaf == "running_mean":
            named[f"{layer}.{_COUNTER}"] = np.zeros((), np.int64)
    return named


def from_torch(arrays: dict[str, Array], source: str) -> dict[str, Array]:
    named = {}
    for name, array in arrays.items():
        # DistributedDataParallel and torch.compile each put a word in front.
        layer, _, leaf = re.sub(r"^(module\.|_orig_mod\.|model\.)+", "", name).rpartition(".")
        if leaf == _COUNTER:
            continue
        for ours, theirs in _SHORTCUTS.items():
            layer = layer.replace(theirs, ours)
        layer = layer.replace(".", "_", 1).replace(".", "/")
        places = [ours for ours, theirs in _LEAVES.items() if theirs == leaf]
        if not places or not re.fullmatch(_LAYER, layer):
            raise UsageError(
                f"{source} has {name}, so it is neither a bspmpi export nor a plain ResNet in "
                "torchvision's or timm's names."
            )
        part, _, leaf = places[0 if array.ndim > 1 else -1].rpartition("/")
        array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        named[f"{part}/{layer}/{leaf}"] = np.ascontiguousarray(array)
    return named
