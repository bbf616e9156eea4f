"""Kills a run at random moments, resumes it each time, and compares it with an unbroken run.

It then shows the memory of a rank and of its loader over a long run.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import psutil

SIGNALS = (signal.SIGKILL,) * 3 + (signal.SIGTERM, signal.SIGUSR1)
MODEL = ["mlp", "--set", "width=16", "--augment", "--image-size", "8"]
GONE_SECONDS = 10


def launch(out, steps, *options):
    command = ["mpirun", "-n", "2", sys.executable, "-m", "bspmpi.train", *MODEL, *options]
    command += ["--steps", str(steps), "--out", str(out), "--resume"]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return psutil.Popen(command, **quiet)


def members(job):
    found = {"mpirun": [job]}
    for process in job.children(recursive=True):
        with suppress(psutil.Error):
            words = " ".join(process.cmdline())
            kind = (
                "loader" if "loaders.worker" in words else "rank" if "bspmpi" in words else "proxy"
            )
            found.setdefault(kind, []).append(process)
    return found


def logged_step(out):
    with suppress(OSError, ValueError, IndexError):
        return json.loads((out / "metrics.jsonl").read_bytes().splitlines()[-2])["step"]
    return 0


def outcome(out):
    arrays = {}
    with h5py.File(max(out.glob("checkpoints/step-*.h5")), locking=False) as file:
        file.visititems(arrays.__setitem__)
        arrays = {k: x[()].tobytes() for k, x in arrays.items() if isinstance(x, h5py.Dataset)}
    lines = (out / "metrics.jsonl").read_text().splitlines()
    return arrays, [{**json.loads(line), "seconds": 0} for line in lines]


def strike(job, out, rng, goal):
    """A fifth of the blows fall in start-up, and the rest once the run has passed `goal`."""
    if rng.random() < 0.2:
        time.sleep(rng.uniform(0.1, 2.5))
    else:
        while logged_step(out) < goal and job.poll() is None:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.05))
    assert job.poll() is None, f"the run ended by itself, with status {job.returncode}"
    everyone = members(job)
    kind = rng.choice(sorted(everyone))
    number = rng.choice(SIGNALS) if kind in ("rank", "mpirun") else signal.SIGKILL
    rng.choice(everyone[kind]).send_signal(number)
    job.wait(60)
    processes = [process for group in everyone.values() for process in group]
    deadline = time.monotonic() + GONE_SECONDS
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process} outlived {number.name} to a {kind}"
                time.sleep(0.05)
    return f"{number.name} to {kind}"


def soak(folder, kills, exchange, seed):
    rng, steps = random.Random(seed), 100 * kills + 1000
    options = ["--exchange", exchange, "--checkpoint-every", "13", "--log-every", "3"]
    assert launch(folder / "whole", steps, *options).wait() == 0
    out, blows = folder / "broken", Counter()
    for _ in range(kills):
        goal = logged_step(out) + rng.randrange(5, 60)
        blows[strike(launch(out, steps, *options), out, rng, goal)] += 1
    assert launch(out, steps, *options).wait() == 0
    assert outcome(out) == outcome(folder / "whole"), "the broken run differs"
    assert not list(Path("/dev/shm").glob("bspmpi*"))
    print(f"same bits and metrics after {kills} blows: {dict(blows)}")


def memory(out, steps):
    job, sizes = launch(out, steps), []
    while job.poll() is None:
        with suppress(psutil.Error, KeyError):
            each = members(job)
            largest = [max(x.memory_info().rss for x in each[k]) / 1e6 for k in ("rank", "loader")]
            sizes.append([logged_step(out), *largest])
        time.sleep(0.5)
    assert job.returncode == 0
    sizes = np.array([size for size in sizes if 0.1 * steps < size[0] < 0.99 * steps])
    for step, rank, loader in sizes[[0, len(sizes) // 2, -1]]:
        print(f"step {step:6.0f}: rank {rank:.1f} MB, loader {loader:.1f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--exchange", default="cdd")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--memory-steps", type=int, default=20_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.kills:
            soak(Path(folder), args.kills, args.exchange, args.seed)
        if args.memory_steps:
            memory(Path(folder, "long"), args.memory_steps)
