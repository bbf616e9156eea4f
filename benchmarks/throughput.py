"""Samples a second of bspmpi and its peers in turn: whole steps, loader included.

Each figure is the median step of a launch, after warm-up, and the best of the rounds. DDP is given
the best of its memory layouts and, with --compile, of `torch.compile` too.
"""

import argparse

import numpy as np
from launches import WARMUP_STEPS, Case, ddp, mpirun, noise, ours, step_seconds, stock_flax

STOCK = [
    *(f"flax-resnet50,{x}" for x in ("32,64", "96,32", "176,20", "224,16")),
    *("gpt,192,12", "vit,176,24", "mobilenet,128,48", "unet,112,6", "volumes,40,6,2,10"),
]
ZOO = [
    *(f"{name},224,16" for name in ("resnet18", "resnet50", "googlenet", "alexnet")),
    *("vgg16,128,8", "wide-resnet,32,64,2,10"),
    *(f"{name},32,128,2,10" for name in ("lenet", "mlp", "lstm", "example")),
]


def rates(case, precision, args):
    """bspmpi's in each environment, then DDP's best with its settings, then plain JAX's."""
    quick = case.model in ("lenet", "mlp", "lstm", "example")
    steps = 60 if quick else int(np.clip(1e6 / (case.batch * case.size**2), 5, 15))
    given = f"--precision={precision}"

    with noise(case, WARMUP_STEPS + steps) as options:

        def rate(trainer, *python):
            launch = mpirun(case.ranks), trainer, options, *python
            return case.batch / min(step_seconds(*launch) for _ in range(args.rounds))

        layouts = ["nhwc"] if case.model in ("gpt", "vit") else ["nchw", "nhwc"]
        peers = {layout: rate(ddp(case.model, layout, given)) for layout in layouts}
        own = [rate(ours(case.model, given), *python) for python in [[], *args.also]]
        if args.compile:
            layout = max(peers, key=peers.get)
            peers[f"{layout}, compiled"] = rate(ddp(case.model, layout, given, "--compile"))
        plain = [rate(stock_flax(case.model))] if args.flax else []
    return own, max(peers.items(), key=lambda peer: peer[1]), plain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    form = "MODEL,SIZE,BATCH[,RANKS[,CLASSES]]"
    parser.add_argument("cases", nargs="*", type=Case.of, metavar=form)
    parser.add_argument("--zoo", action="store_true", help="the zoo, not flax_nets.py's networks")
    parser.add_argument("--precision", nargs="+", default=["float32", "bf16"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--compile", action="store_true", help="minutes more for each case")
    parser.add_argument("--flax", action="store_true", help="also time plain JAX, in float32")
    parser.add_argument(
        "--also", nargs=1, action="append", default=[], metavar="PYTHON", help="with another JAX"
    )
    args = parser.parse_args()
    heads = ["model", "size", "batch", "ranks", "precision", "DDP", "its best"]
    heads += ["bspmpi", "ratio"] * (1 + len(args.also)) + ["plain JAX"] * args.flax
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for case in args.cases or map(Case.of, ZOO if args.zoo else STOCK):
        for precision in args.precision:
            own, (settings, peer), plain = rates(case, precision, args)
            cells = [f"`{case.model}`", *case[1:4], precision, f"{peer:.4g}", settings]
            cells += [text for rate in own for text in (f"{rate:.4g}", f"{rate / peer:.2f}")]
            cells += [f"{rate:.4g}" for rate in plain]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
