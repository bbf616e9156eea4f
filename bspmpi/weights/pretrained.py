"""Reads whatever `--init` names."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16, which files may hold.
import numpy as np
import safetensors

from bspmpi.errors import UsageError
from bspmpi.loaders.columns import Array
from bspmpi.weights.torch_names import from_torch
from bspmpi.weights.trained import load

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar")


@dataclass(frozen=True)
class Weights:
    arrays: dict[str, Array]  # under their names in a checkpoint
    normalisation: dict[str, Array]
    class_names: tuple[str, ...]  # empty if not known


def absolute_source(source: str) -> str:
    path = Path(source).expanduser()
    return source if _names_a_repository(source) else str(path.absolute())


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
        trained = load(path)
        return Weights(trained.arrays, trained.normalisation, trained.class_names)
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
