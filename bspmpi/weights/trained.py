"""`bspmpi.load`: a checkpoint's weights in NumPy. It needs no MPI, and runs no model's code."""

import functools
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bspmpi.errors import UsageError
from bspmpi.files import replacing
from bspmpi.keys import bits_as_keys, keys_as_bits
from bspmpi.loaders.columns import Array
from bspmpi.storage import checkpoint
from bspmpi.storage.checkpoint import Header
from bspmpi.storage.run_folder import RunFolder
from bspmpi.trees import filled
from bspmpi.weights.torch_names import to_torch


class Trained:
    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.header, self.step = path, header, header.step
        self.arrays = checkpoint.read(path, ["params", "model_state"])
        self.normalisation = checkpoint.read(path, None, "normalisation")
        self.class_names: tuple[str, ...] = tuple((header.classifier or {}).get("class_names", ()))

    def __repr__(self) -> str:
        return f"Trained({str(self.path)!r}, step {self.step})"

    @property
    def params(self) -> Any:
        """Nested dicts and lists."""
        return _nested(self.arrays).get("params", {})

    @property
    def state(self) -> Any:
        return _nested(self.arrays).get("model_state", {})

    def like(self, params: Any, state: Any = None) -> tuple[Any, Any]:
        """The weights in the structure and types of these pytrees, such as an Equinox module."""
        like = keys_as_bits({"params": params, "model_state": state})
        wanted = ("params", "model_state") if state is not None else "params"
        arrays = {name: array for name, array in self.arrays.items() if name.startswith(wanted)}
        found = bits_as_keys(filled(like, arrays, f"{self.path} is of another model"))
        return found["params"], found["model_state"]

    def export(self, path: str | Path, *, torch: bool = False) -> None:
        """Writes safetensors: under the checkpoint's names, or a ResNet under torchvision's."""
        facts = {
            "names": "torch" if torch else "bspmpi",
            "step": self.step,
            "normalisation": {name: x.tolist() for name, x in self.normalisation.items()},
            **(self.header.classifier or {}),
        }
        arrays = to_torch(self.arrays) if torch else self.arrays
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        content = safetensors.numpy.save(arrays, {"bspmpi": json.dumps(facts)})
        try:
            with replacing(Path(path)) as partial:
                partial.write_bytes(content)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}.") from None


def load(run: str | Path, *, best: bool = False) -> Trained:
    """`run` is a checkpoint, or a run's folder, whose newest whole or best checkpoint is taken."""
    path = Path(run).expanduser()
    if not path.exists():
        raise UsageError(f"there is no run or checkpoint {run}. Check the path.")
    if not path.is_dir():
        if best:
            raise UsageError(f"{run} is one checkpoint. To pick the best, give its run's folder.")
        return Trained(path, _verified(path))
    inside = path.name == "checkpoints" and not (path / "checkpoints").exists()
    folder = RunFolder(path.parent if inside else path)
    if not (header := folder.newest_whole(functools.partial(print, file=sys.stderr))):
        raise UsageError(f"{run} holds no checkpoint. Give a run's folder, as --out named it.")
    if best:
        if not (record := header.progress.get("best")):
            raise UsageError(f"{run} has no best checkpoint: it monitored no validation metric.")
        header = _verified(folder.checkpoint_path(record["step"]))
    return Trained(folder.checkpoint_path(header.step), header)


def _verified(path: Path) -> Header:
    try:
        return checkpoint.verify(path)
    except checkpoint.Damaged as damage:
        raise UsageError(f"{path} is not a whole bspmpi checkpoint ({damage}).") from None


def _nested(arrays: Mapping[str, Array]) -> Any:
    groups: dict[str, dict[str, Array]] = {}
    for name, array in arrays.items():
        first, _, rest = name.partition("/")
        groups.setdefault(first, {})[rest] = array
    tree = {key: group[""] if "" in group else _nested(group) for key, group in groups.items()}
    places = [str(place) for place in range(len(tree))]
    return [tree[place] for place in places] if tree and tree.keys() == set(places) else tree
