"""What surrounds the arithmetic: scaling, overlap, fixed cost, jitter, start-up and memory."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import psutil
from launches import HERE, Case, ddp, mpirun, noise, ours, step_seconds
from memory import write_rows

LARGE = Case("resnet50", 224, 16)
HALF_THE_CORES = ["env", f"PJRT_NPROC={max(1, len(os.sched_getaffinity(0)) // 2)}"]
LAYOUTS = ("nchw", "nhwc")
PEAK = (
    "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL)"
)
PEAK += "; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss / 1e3)"


def side_by_side():
    """Two jobs of one rank, each with half the batch and half the cores: the slower one's step."""
    with noise(LARGE._replace(batch=8), 8) as options, ThreadPoolExecutor() as pool:
        return max(
            pool.map(lambda _: step_seconds(HALF_THE_CORES, ours("resnet50"), options), range(2))
        )


def scaling(args):
    with noise(LARGE, 8) as options:
        rounds = [
            (side_by_side(), step_seconds(mpirun(2), ours("resnet50"), options)) for _ in range(2)
        ]
    apart, together = np.min(rounds, axis=0)
    print(f"two ranks: {together:.3f} s a step; apart: {apart:.3f} s; {apart / together:.1%}")


def overlap(args):
    if not args.hosts:
        return print("overlap: pass --hosts, a command that starts one rank on each of two hosts")
    hosts = shlex.split(args.hosts)
    with tempfile.TemporaryDirectory() as folder, noise(LARGE, 8) as options:
        command = ["-m", "bspmpi.compare", "--sizes=102.2MB", "--exchange=auto", "--repeats=3"]
        subprocess.run(
            [*hosts, sys.executable, *command, f"--json={folder}/x.json"],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        alone = json.loads(Path(folder, "x.json").read_text())[0]["exchange_ms"] / 1000
        launchers = ([*hosts, *HALF_THE_CORES], mpirun(2))
        linked, local = np.min(
            [[step_seconds(x, ours("resnet50"), options) for x in launchers] for _ in range(2)],
            axis=0,
        )
        peer = min(step_seconds(hosts, ddp("resnet50", layout), options) for layout in LAYOUTS)
    return print(
        f"a step: {linked:.3f} s over the link, {local:.3f} s on one host; the exchange alone "
        f"{alone:.3f} s, so {1 - (linked - local) / alone:.0%} is hidden; {peer / linked:.2f}x DDP"
    )


def fixed_cost(args):
    steps, rng = 5000, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(Path(folder, "rows.h5"), "w") as file:
            file["train/x"] = rng.standard_normal((32 * steps, 8), np.float32)
            file["train/labels"] = rng.integers(4, size=32 * steps)
        trainer = [
            "-m",
            "bspmpi.train",
            "mlp",
            "--set=width=8",
            "--set=dropout=0",
            "--batch-size=32",
        ]
        options = [f"--data={folder}/rows.h5", f"--steps={steps}", "--log-every=100"]
        seconds = step_seconds(mpirun(args.ranks), trainer, options) / 100
    print(f"a tiny MLP on {args.ranks} ranks: {1000 * seconds:.3f} ms a whole step")


def jitter(args):
    with tempfile.TemporaryDirectory() as folder:
        data = write_rows(Path(folder, "rows.h5"), 8, np.arange(12_800) % 2)
        for exchange in ("cdd", "avg,every=20", "cdd,delay=2"):
            trainer = ["-m", "bspmpi.train", str(HERE / "hiccups.py"), f"--exchange={exchange}"]
            options = [f"--data={data}", "--steps=200", "--log-every=20"]
            seconds = step_seconds(mpirun(2), trainer, options) / 20
            print(f"ranks that lose 60 ms in turn, {exchange}: {1000 * seconds:.1f} ms a step")


def sharding(args):
    def node_peak(command):
        """Shared pages count once."""
        job, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
        while job.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(x.memory_full_info().pss for x in job.children(True)))
            time.sleep(0.05)
        assert job.returncode == 0
        return peak

    with tempfile.TemporaryDirectory() as folder:
        data = write_rows(Path(folder, "rows.h5"), 5000, np.arange(512) % 2)
        model = ["mlp", "--set=width=5000", "--set=depth=4", "--optimizer=adamw", "--lr=1e-5"]
        options = [f"--data={data}", "--batch-size=32", "--log-every=1"]
        for name, flags in (("plain", []), ("sharded", ["--shard-optimizer"])):
            trainer = ["-m", "bspmpi.train", *model, *flags]
            seconds = step_seconds(mpirun(4), trainer, [*options, "--steps=10"])
            out = f"--out={folder}/{name}"
            peak = node_peak([*mpirun(4), sys.executable, *trainer, *options, "--steps=4", out])
            print(
                f"{name}: {1000 * seconds:.0f} ms a step; the node's peak is {peak / 1e6:,.0f} MB"
            )


def start_up(args):
    def first_step(ranks, cache):
        with tempfile.TemporaryDirectory() as out:
            command = [
                *mpirun(ranks),
                sys.executable,
                "-m",
                "bspmpi.train",
                "resnet50",
                "--steps=1",
            ]
            started, env = time.perf_counter(), {**os.environ, "XDG_CACHE_HOME": cache}
            with subprocess.Popen(
                [*command, "--out", out], stdout=subprocess.PIPE, text=True, env=env
            ) as job:
                return [time.perf_counter() - started for x in job.stdout if "step 1/" in x].pop()

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        one, cold, warm = first_step(1, first), first_step(4, second), first_step(4, second)
    print(
        f"to the first step: one rank {one:.1f} s; four {cold:.1f} s ({cold / one:.2f}x); "
        f"warm {warm:.1f} s ({warm / cold:.2f} of cold)"
    )


def memory(args):
    def peak(trainer):
        with tempfile.TemporaryDirectory() as out:
            command = [*mpirun(2), sys.executable, *trainer, *options, "--out", out]
            return float(subprocess.check_output([sys.executable, "-c", PEAK, *command]))

    with noise(LARGE, 6) as options:
        peak(ours("resnet50"))
        own, peer = peak(ours("resnet50")), min(peak(ddp("resnet50", x)) for x in LAYOUTS)
    print(f"peak resident memory of a rank: {own:,.0f} MB; DDP {peer:,.0f} MB")


if __name__ == "__main__":
    parts = {
        x.__name__: x for x in (scaling, overlap, fixed_cost, jitter, sharding, start_up, memory)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--hosts", help="for overlap, such as 'mpirun -hosts a,b -ppn 1 -n 2'")
    parser.add_argument("--ranks", type=int, default=2, help="for fixed_cost")
    args = parser.parse_args()
    for name in args.parts or parts:
        parts[name](args)
