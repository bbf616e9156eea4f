"""Peak memory of real commands: a large model, a long log, and many classes."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

WIDTH = 5000


def measured(command, *arguments):
    """The largest process's peak resident bytes, and the number of lines printed."""
    call = [sys.executable, "-m", f"bspmpi.{command}", *map(str, arguments)]
    with subprocess.Popen(call, stdout=subprocess.PIPE) as process:
        lines = sum(1 for _ in process.stdout)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(call)} failed")
    return usage.ru_maxrss * 1024, lines


def write_rows(path, features, labels):
    with h5py.File(path, "w") as file:
        for seed, split in enumerate(("train", "val")):
            file[f"{split}/x"] = np.random.default_rng(seed).random((len(labels), features), "f4")
            file[f"{split}/labels"] = labels
    return path


def large_model(folder, millions):
    data = write_rows(folder / "wide.h5", WIDTH, np.arange(16) % 2)
    depth = max(1, round(millions * 1e6 / WIDTH**2))
    weights = depth * (WIDTH + 1) * WIDTH
    model = ["mlp", f"--set=width={WIDTH}", f"--set=depth={depth}", "--optimizer=sgd", "--lr=1e-4"]
    run = ["--data", data, "--out", folder / "large", "--batch-size=8", "--checkpoint-every=2"]
    for title, options in (("train", ["--steps=4"]), ("resume", ["--steps=8", "--resume"])):
        peak, _ = measured("train", *model, *run, "--keep=1", *options)
        case = f"{title} {weights / 1e6:.0f} million weights, SGD with momentum, saving"
        yield case, peak, f"{peak / (4 * weights):.2f} times the weights"


def long_log(folder, lines):
    (run := folder / "long").mkdir()
    with (run / "metrics.jsonl").open("w") as file:
        for step in range(1, lines + 1):
            when = {"split": "train", "step": step, "epoch": 1, "seconds": step / 10, "samples": 64}
            figures = {"loss": step**-0.2, "accuracy": step / lines, "top5": 1.0, "lr": 0.1}
            print(json.dumps(when | figures), file=file)
    yield f"report on {lines:,} lines", measured("report", run)[0], ""


def many_classes(folder, classes):
    labels = np.linspace(0, classes - 1, 2000).astype(int)
    data, run = write_rows(folder / "classes.h5", 4, labels), folder / "classes"
    model = ["mlp", "--set=depth=0", f"--classes={classes}"]
    measured("train", *model, "--data", data, "--out", run, "--steps=1")
    peak, lines = measured("evaluate", run)
    yield f"evaluate {classes:,} classes", peak, f"{lines:,} lines printed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=200, help="of weights; 0 to leave out")
    parser.add_argument("--lines", type=int, default=1_000_000, help="0 to leave out")
    parser.add_argument("--classes", type=int, default=100_000, help="0 to leave out")
    args = parser.parse_args()
    cases = (large_model, args.millions), (long_log, args.lines), (many_classes, args.classes)
    print("| command | peak memory, MB | |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for case, size in cases:
            for title, peak, note in case(Path(folder), size) if size else ():
                print(f"| {title} | {peak / 1e6:,.0f} | {note} |", flush=True)


if __name__ == "__main__":
    main()
