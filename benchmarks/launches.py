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

HERE = Path(__file__).parent
WARMUP_STEPS = 3
MODELS = {"example": (str(HERE.parent / "examples/flax_linen.py"), {"width": 64})}


class Case(NamedTuple):
    model: str
    pixels: int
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
    return [
        "-m",
        "bspmpi.train",
        reference,
        *own,
        "--log-every=1",
        "--lr=1e-4",
        "--augment",
        "--flip",
        *options,
    ]


def ddp(model, layout, *options):
    return [str(HERE / "torch_ddp.py"), model, "--layout", layout, *options]


def stock_flax(model):
    return [str(HERE / "stock_flax.py"), model]


@contextmanager
def noise(case, steps):
    """Yields the options for so many steps, on images a seventh larger than their crops."""
    rng, side, samples = np.random.default_rng(0), case.pixels * 8 // 7, steps * case.batch
    with tempfile.NamedTemporaryFile(suffix=".h5") as data:
        with h5py.File(data.name, "w") as file:
            file["train/images"] = rng.integers(256, size=(samples, side, side, 3), dtype=np.uint8)
            file["train/labels"] = rng.integers(case.classes, size=samples)
        sizes = f"--image-size={case.pixels} --batch-size={case.batch} --classes={case.classes}"
        yield [*sizes.split(), f"--steps={steps}", f"--data={data.name}"]


def mpirun(ranks):
    return ["mpirun", "-n", str(ranks)]


def step_seconds(launcher, trainer, options):
    """The median step, after warm-up."""
    with tempfile.TemporaryDirectory() as out:
        command = [*launcher, sys.executable, *trainer, *options, "--out", out]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=1800)
        lines = Path(out, "metrics.jsonl").read_text().splitlines()
    return np.median(np.diff([json.loads(line)["seconds"] for line in lines])[WARMUP_STEPS - 1 :])
