"""Training from a script: `mpirun -n 2 python examples/script.py`, or with no mpirun."""

import bspmpi


def good_enough(progress):
    return progress.split == "val" and progress.metrics["accuracy"] > 0.95


result = bspmpi.fit("mlp", set={"width": 128}, callbacks=[good_enough])
if result.rank == 0:
    print(f"{result.validation['accuracy']:.1%} after {result.step} steps")
