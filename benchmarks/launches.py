"""Starts a trainer on noise, and reads its pace and its peak memory."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from shapes import VOCABULARY

HERE = Path(__file__).parent
WARMUP_STEPS = 3
MODELS = {"example": (str(HERE.parent / "examples/flax_linen.py"), {"width": 64})}
MODELS |= {
    name: (f"{HERE / 'flax_nets.py'}:{name.removeprefix('flax-')}", {})
    for name in ("flax-resnet50", "gpt", "vit", "mobilenet", "unet", "volumes")
}
NOT_OF_IMAGES = ("gpt", "volumes")


class Case(NamedTuple):
    model: str
    size: int  # an image's or a volume's side, or a sequence's length
    batch: int
    ranks: int = 2
    classes: int = 1000

    @classmethod
    def of(cls, text):
        model, *numbers = text.split(",")
        return cls(model, *map(int, numbers))


def ours(model, *options):
    reference, settings = MODELS.get(model, (model, {}))
    own = [f"--set={name}={value}" for name, value in settings.items()]
    own += [] if model in NOT_OF_IMAGES else ["--augment", "--flip"]
    return ["-m", "bspmpi.train", reference, *own, "--log-every=1", "--lr=1e-4", *options]


def ddp(model, layout, *options):
    return [str(HERE / "torch_ddp.py"), model, "--layout", layout, *options]


def stock_flax(model):
    return [str(HERE / "stock_flax.py"), model]


@contextmanager
def noise(case, steps):
    """Yields the options for so many steps. Images are a seventh larger than their crops."""
    rng, side, samples = np.random.default_rng(0), case.size * 8 // 7, steps * case.batch
    options = [f"--batch-size={case.batch}", f"--steps={steps}"]

    def drawn(end, *shape):
        return rng.integers(end, size=(samples, *shape), dtype=np.uint8 if end <= 256 else np.int32)

    if case.model == "gpt":
        arrays = {"x": drawn(VOCABULARY, case.size + 1)}
    elif case.model == "unet":
        arrays = {"images": drawn(256, side, side, 3), "mask": drawn(2, side, side)}
    else:
        is_volume = case.model == "volumes"
        name, shape = ("x", (*[case.size] * 3, 1)) if is_volume else ("images", (side, side, 3))
        arrays = {name: drawn(256, *shape), "labels": drawn(case.classes)}
        options.append(f"--classes={case.classes}")
    if "images" in arrays:
        options.append(f"--image-size={case.size}")
    with tempfile.NamedTemporaryFile(suffix=".h5") as data:
        with h5py.File(data.name, "w") as file:
            file.update({f"train/{name}": array for name, array in arrays.items()})
        yield [*options, f"--data={data.name}"]


def mpirun(ranks):
    return ["mpirun", "-n", str(ranks)]


def step_seconds(launcher, trainer, options, python=sys.executable):
    """The median step, after warm-up."""
    with tempfile.TemporaryDirectory() as out:
        command = [*launcher, python, *trainer, *options, "--out", out]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=1800)
        lines = Path(out, "metrics.jsonl").read_text().splitlines()
    return np.median(np.diff([json.loads(line)["seconds"] for line in lines])[WARMUP_STEPS - 1 :])
