"""Images/s of bspmpi and its peers in turn: whole steps in float32, loader included.

Each figure is the median step of a launch, after warm-up, and the best of the rounds. DDP is
given the better of its two memory layouts.
"""

import argparse

import numpy as np
from launches import WARMUP_STEPS, Case, ddp, mpirun, noise, ours, step_seconds, stock_flax

RESNET50 = [f"resnet50,{x}" for x in ("32,64", "32,64,4", "64,64", "96,32", "144,24", "224,16")]
ZOO = [
    *(f"{name},224,16" for name in ("resnet18", "googlenet", "alexnet")),
    *("resnet34,160,16", "resnet101,96,16", "resnet152,96,16", "vgg16,128,8"),
    "wide-resnet,32,64,2,10",
    *(f"{name},32,128,2,10" for name in ("lenet", "mlp", "lstm", "example")),
]


def rates(case, rounds, flax):
    quick = case.model in ("lenet", "mlp", "lstm", "example")
    steps = WARMUP_STEPS + (
        60 if quick else int(np.clip(1e6 / (case.batch * case.pixels**2), 4, 15))
    )
    trainers = [ours(case.model), ddp(case.model, "nchw"), ddp(case.model, "nhwc")]
    trainers += [stock_flax(case.model)] * flax
    with noise(case, steps) as options:
        seconds = [
            [step_seconds(mpirun(case.ranks), trainer, options) for trainer in trainers]
            for _ in range(rounds)
        ]
    own, nchw, nhwc, *stock = case.batch / np.min(seconds, axis=0)
    return own, [max(nchw, nhwc), *stock]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    form = "MODEL,PIXELS,BATCH[,RANKS[,CLASSES]]"
    parser.add_argument("cases", nargs="*", type=Case.of, metavar=form)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--flax", action="store_true", help="also time stock Flax")
    args = parser.parse_args()
    heads = ["model", "pixels", "batch", "ranks", "bspmpi", "DDP", "ratio"]
    heads += ["stock Flax", "ratio"] * args.flax
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for case in args.cases or map(Case.of, RESNET50 + ZOO):
        own, others = rates(case, args.rounds, args.flax)
        cells = [f"`{case.model}`", *case[1:4], f"{own:.4g}"]
        cells += [text for other in others for text in (f"{other:.4g}", f"{own / other:.2f}")]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
