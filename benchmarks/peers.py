"""What the peers' training scripts share: their options, their batches and their log."""

import argparse
import json
import os
import time
from pathlib import Path

import h5py
import numpy as np

RANK, RANKS = int(os.environ.get("PMI_RANK", 0)), int(os.environ.get("PMI_SIZE", 1))
THREADS = max(1, len(os.sched_getaffinity(0)) // RANKS)


def parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model")
    for name in ("--image-size", "--batch-size", "--steps", "--classes"):
        parser.add_argument(name, type=int)
    for name in ("--data", "--out"):
        parser.add_argument(name, type=Path, required=True)
    return parser


def crop_and_flip(image, size):
    top, left = np.random.randint(len(image) - size + 1, size=2)
    crop = image[top : top + size, left : left + size]
    return (crop[:, ::-1] if np.random.rand() < 0.5 else crop).copy()


class Samples:
    """Inputs and targets. Images are cropped, flipped and left as uint8, which is the faster."""

    def __init__(self, path, size):
        self.size = size
        self.arrays = dict(h5py.File(path, "r", locking=False)["train"])
        if "labels" in self.arrays:
            self.arrays["labels"] = self.arrays["labels"][:]

    def __len__(self):
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, index):
        match {name: array[index] for name, array in self.arrays.items()}:
            case {"images": image, "mask": mask}:
                both = crop_and_flip(np.dstack([image, mask]), self.size)
                return both[..., :3], both[..., 3]
            case {"images": image, "labels": label}:
                return crop_and_flip(image, self.size), label
            case {"x": volume, "labels": label}:
                return volume, label
            case {"x": tokens}:
                return tokens[:-1], tokens[1:]


def logged(batches, args):
    """Yields the batches, and writes when each step ended, as bspmpi does."""
    lines = []
    for step, batch in zip(range(1, args.steps + 1), batches, strict=False):
        yield batch
        lines.append(json.dumps({"step": step, "seconds": time.perf_counter()}))
    if RANK == 0:
        (args.out / "metrics.jsonl").write_text("\n".join(lines))
