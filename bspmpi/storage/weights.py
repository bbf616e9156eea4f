"""Weights outside a run: `bspmpi.load`, exports, and whatever `--init` names.

Nothing here needs MPI, or runs a model's code.
"""

import functools
import json
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16, which files may hold.
import numpy as np
import safetensors
import safetensors.numpy

from bspmpi.errors import UsageError
from bspmpi.files import replacing
from bspmpi.loaders.dataset import Array
from bspmpi.options import ExportOptions
from bspmpi.storage import checkpoint
from bspmpi.storage.checkpoint import Header
from bspmpi.storage.run_folder import RunFolder
from bspmpi.trees import bits_as_keys, filled, keys_as_bits

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar")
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


@dataclass(frozen=True)
class Weights:
    arrays: dict[str, Array]  # under their names in a checkpoint
    normalisation: dict[str, Array]
    class_names: tuple[str, ...]  # empty if not known


class Trained:
    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.header, self.step = path, header, header.step
        self.arrays = checkpoint.read(path, ["params", "model_state"])
        self.normalisation = checkpoint.read(path, None, "normalisation")
        self.class_names: tuple[str, ...] = (
            header.data.class_names if header.data.needs.labels else ()
        )

    def __repr__(self) -> str:
        return f"Trained({str(self.path)!r}, step {self.step})"

    @property
    def weights(self) -> Weights:
        return Weights(self.arrays, self.normalisation, self.class_names)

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
        facts: dict[str, Any] = {
            "names": "torch" if torch else "bspmpi",
            "step": self.step,
            "normalisation": {name: x.tolist() for name, x in self.normalisation.items()},
        }
        data = self.header.data
        if data.needs.images or data.needs.labels:
            size, fraction = (data.crop.size, data.crop.fraction) if data.crop else (None, None)
            facts |= {"class_names": self.class_names, "size": size, "centre_crop": fraction}
        arrays = to_torch(self.arrays) if torch else self.arrays
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        content = safetensors.numpy.save(arrays, {"bspmpi": json.dumps(facts)})
        with replacing(Path(path), "safetensors") as partial:
            partial.write_bytes(content)


def load(run: str | Path, *, best: bool = False) -> Trained:
    """`run` is a checkpoint, or a run's folder, whose newest intact or best checkpoint is taken."""
    path = Path(run).expanduser()
    if not path.exists():
        raise UsageError(f"there is no run or checkpoint {run}. Check the path.")
    if not path.is_dir():
        if best:
            raise UsageError(f"{run} is one checkpoint. To pick the best, give its run's folder.")
        return Trained(path, _verified(path))
    inside = path.name == "checkpoints" and not (path / "checkpoints").exists()
    folder = RunFolder(path.parent if inside else path)
    if not (header := folder.newest_intact(functools.partial(print, file=sys.stderr))):
        raise UsageError(f"{run} holds no checkpoint. Give a run's folder, as --out named it.")
    if best:
        if not (record := header.progress.get("best")):
            raise UsageError(
                f"{run} has no best checkpoint, since it monitored no metric. Leave out --best, "
                "or train with --monitor."
            )
        header = _verified(folder.checkpoint_path(record["step"]))
    return Trained(folder.checkpoint_path(header.step), header)


def export(options: ExportOptions) -> None:
    """The `export` command."""
    if not (options.run and options.out):
        raise UsageError("name a RUN, and then the .safetensors file to write. See --help.")
    if options.out.exists() and not options.overwrite:
        raise UsageError(f"{options.out} is there already. Pass --overwrite, or another name.")
    trained = load(options.run, best=options.best)
    trained.export(options.out, torch=options.torch)
    print(f"wrote {options.out}, from {trained.path}")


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


def read_weights(source: str) -> Weights:
    path = _downloaded(source) if _names_a_repository(source) else Path(source).expanduser()
    if not path.exists():
        raise UsageError(
            f"there is no file {source}. --init takes a run's folder, a checkpoint, a "
            ".safetensors file, or a Hugging Face name such as timm/resnet50.a1_in1k."
        )
    if path.suffix.lower() in _PICKLES:
        raise UsageError(
            f"{source} is a pickle, which could run any code. Save its state_dict with "
            "safetensors.torch.save_file, and pass that file."
        )
    path = path / _WEIGHTS if (path / _WEIGHTS).exists() else path
    if path.is_dir() or path.suffix == ".h5" or h5py.is_hdf5(path):
        return load(path).weights
    return _from_safetensors(path, source)


def _names_a_repository(source: str) -> bool:
    """`runs/typo` is a missing folder, since `runs` is here."""
    path = Path(source)
    is_a_file = path.suffix in (".h5", ".safetensors", *_PICKLES) or path.exists()
    in_runs = path.parent.name == "runs" and path.parent.is_dir()
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not (is_a_file or in_runs)


def _downloaded(name: str) -> Path:
    from huggingface_hub import hf_hub_download  # It is slow to import.
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        weights = Path(hf_hub_download(name, _WEIGHTS))
        try:
            hf_hub_download(name, _CONFIG)  # It lands beside the weights.
        except EntryNotFoundError as missing:
            if isinstance(missing, LocalEntryNotFoundError):
                raise  # There may be one, which the network kept from us.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(
            f"{name} is no file here, and Hugging Face did not give its weights: {cause}. Check "
            f"the name, or download {_WEIGHTS} and {_CONFIG} and pass their folder."
        ) from None
    return weights


def _from_safetensors(path: Path, source: str) -> Weights:
    try:
        with safetensors.safe_open(path, "numpy") as file:  # type: ignore[no-untyped-call,unused-ignore]
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            facts = json.loads((file.metadata() or {}).get("bspmpi", "{}"))
    except (safetensors.SafetensorError, OSError, ValueError, TypeError) as error:
        raise UsageError(
            f"{source} is not a whole safetensors file or checkpoint: {error}."
        ) from None
    if broken := [x for x, array in arrays.items() if not np.isfinite(array).all() and not facts]:
        raise UsageError(f"{broken[0]} in {source} is not finite (NaN or inf).")
    if not facts or facts["names"] == "torch":
        arrays = from_torch(arrays, source)
    levels = facts["normalisation"] if facts else _published_normalisation(path, source)
    normalisation = {name: np.array(values, np.float32) for name, values in levels.items()}
    return Weights(arrays, normalisation, tuple(facts.get("class_names", ())))


def _published_normalisation(path: Path, source: str) -> dict[str, Any]:
    """timm's, from the config file beside the weights; otherwise torchvision's."""
    config, beside = {}, path.with_name(_CONFIG)
    try:
        if beside.exists():
            config = json.loads(beside.read_text(encoding="utf-8-sig"))
        family = config.get("architecture", "resnet50")
        given = config.get("pretrained_cfg", config)
        levels = {x: 255 * np.array(given.get(x, usual), float) for x, usual in _IMAGENET.items()}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"cannot read {beside}, which describes the weights: {error}.") from None
    # Some variants have a plain ResNet's weights, and other activations or pooling.
    if not re.fullmatch(r"resnet\d+", str(family)):
        raise UsageError(f"{source} is a {family}, by its {_CONFIG}, and not a plain ResNet.")
    return levels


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
