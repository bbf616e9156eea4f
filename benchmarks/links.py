"""Strategies and DDP's hooks on two hosts: a step's time, accuracy, and the time to a target.

Times run from the end of the first step. The step is the mean of the rest, less validation and
saving. The time to the target includes them. Other options, as --steps=10, go to both trainers.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from launches import HERE
from overheads import HALF_THE_CORES

from bspmpi.files import cache_folder
from bspmpi.loaders.sources import open_dataset


def trained(args, contender, seed, options):
    """The lines of metrics."""
    if contender.startswith("ddp"):
        hook, *settings = contender.removeprefix("ddp:").split(",")
        trainer = [str(HERE / "torch_links.py"), f"--hook={hook}", *(f"--{x}" for x in settings)]
        trainer.append(f"--data={args.data or cache_folder('data') / 'digits-v1.h5'}")
    else:
        trainer = ["-m", "bspmpi.train", f"--exchange={contender}", "--log-every=1"]
        trainer += [f"--data={args.data}"] if args.data else []
    with tempfile.TemporaryDirectory() as out:
        command = [*shlex.split(args.hosts), *HALF_THE_CORES, sys.executable, *trainer, args.model]
        command += [f"--seed={seed}", f"--out={out}", *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=3600)
        return [json.loads(x) for x in Path(out, "metrics.jsonl").read_text().splitlines()]


def figures(lines, target):
    steps, scores = ([x for x in lines if x["split"] == split] for split in ("train", "val"))
    seconds, validated = np.diff([x["seconds"] for x in steps]), {x["step"] for x in scores}
    is_plain = np.array([x["step"] not in validated and x["step"] > 2 for x in steps[:-1]])
    reached = [x["seconds"] - steps[0]["seconds"] for x in scores if x["accuracy"] >= target]
    sent = steps[-1].get("bytes_sent", np.nan) / steps[-1]["step"] / 1e6
    return 1000 * seconds[is_plain].mean(), sent, scores[-1]["accuracy"], [*reached, np.nan][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("contenders", nargs="+", help="a SPEC, or ddp:HOOK[,option=value]")
    parser.add_argument("--hosts", default="mpirun -n 2", help="the launcher")
    parser.add_argument("--model", choices=("resnet50", "lenet"), default="resnet50")
    parser.add_argument("--data", help="(default: the demo)")
    parser.add_argument("--target", type=float, default=0.95)
    parser.add_argument("--seeds", type=int, default=1)
    args, options = parser.parse_known_args()
    open_dataset(None, None)  # This writes the demo's file.
    print("| | ms a step | MB a step | accuracy | seconds to the target |\n|---|---|---|---|---|")
    for contender in args.contenders:
        runs = [
            figures(trained(args, contender, n, options), args.target) for n in range(args.seeds)
        ]
        step, sent, _, seconds = np.mean(runs, axis=0)
        accuracies = ", ".join(f"{run[2]:.1%}" for run in runs)
        print(
            f"| `{contender}` | {step:.0f} | {sent:.3g} | {accuracies} | {seconds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
