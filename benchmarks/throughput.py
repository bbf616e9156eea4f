"""ResNet-50 images/s: bspmpi and PyTorch DDP in turn, whole steps, loader included.

Each figure is the median step of a launch, after warm-up, and the best of the rounds. DDP is
given the better of its two memory layouts.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

CLASSES = 1000
WARMUP_STEPS = 3
TRAINERS = {
    "bspmpi": ["-m", "bspmpi.train", "resnet50", "--log-every", "1", "--lr", "0.001"],
    "ddp nchw": [str(Path(__file__).with_name("torch_ddp.py")), "--layout", "nchw"],
    "ddp nhwc": [str(Path(__file__).with_name("torch_ddp.py")), "--layout", "nhwc"],
}


def write_noise(path, samples, pixels):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["train/images"] = rng.integers(256, size=(samples, pixels, pixels, 3), dtype=np.uint8)
        file["train/labels"] = rng.integers(CLASSES, size=samples)


def step_seconds(trainer, ranks, options):
    with tempfile.TemporaryDirectory() as out:
        command = ["mpirun", "-n", str(ranks), sys.executable, *trainer, *options, "--out", out]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=1800)
        lines = Path(out, "metrics.jsonl").read_text().splitlines()
    return np.median(np.diff([json.loads(line)["seconds"] for line in lines])[WARMUP_STEPS - 1 :])


def measure(pixels, batch, ranks, rounds):
    steps = WARMUP_STEPS + int(np.clip(3e6 / (batch * pixels**2), 5, 25))
    rates = dict.fromkeys(TRAINERS, 0.0)
    with tempfile.NamedTemporaryFile(suffix=".h5") as data:
        write_noise(data.name, steps * batch, pixels * 8 // 7)
        options = f"--image-size {pixels} --batch-size {batch} --steps {steps} --classes {CLASSES}"
        for _ in range(rounds):
            for name, trainer in TRAINERS.items():
                seconds = step_seconds(trainer, ranks, [*options.split(), "--data", data.name])
                rates[name] = max(rates[name], batch / seconds)
    return rates.pop("bspmpi"), max(rates.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["32,64,2", "32,64,4", "96,32,2", "224,16,2"]
    parser.add_argument("cases", nargs="*", default=default, metavar="PIXELS,BATCH,RANKS")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    print("| pixels | global batch | ranks | bspmpi, images/s | DDP, images/s | ratio |")
    print("|---|---|---|---|---|---|")
    for case in args.cases:
        pixels, batch, ranks = map(int, case.split(","))
        ours, theirs = measure(pixels, batch, ranks, args.rounds)
        row = f"| {pixels} | {batch} | {ranks} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |"
        print(row, flush=True)


if __name__ == "__main__":
    main()
