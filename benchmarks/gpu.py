"""ResNet-50 at 224 px in bfloat16, 256 images a GPU, fed by the real loader, beside PyTorch.

PyTorch has AMP, channels-last and `torch.compile`. The card's waiting is how much longer a step
takes in training than on a batch that is already on the card.
"""

import argparse
import subprocess
import sys
import time

import numpy as np
from launches import Case, ddp, mpirun, noise, ours, step_seconds

STEPS = 60


def resident_step_seconds(arguments):
    """The same compiled step, with nothing to wait for."""
    import jax

    from bspmpi import cli
    from bspmpi.cluster import join
    from bspmpi.options import TrainOptions

    cluster, options = join(), TrainOptions.of(cli.Parser("", "", TrainOptions).given(arguments))
    from bspmpi.compiler.rewriting import Target
    from bspmpi.exchanger.strategy import parse_exchange
    from bspmpi.training import startup
    from bspmpi.training.config import resolve
    from bspmpi.training.optimizers import make_optimizers
    from bspmpi.training.state import initial_state
    from bspmpi.training.step import REQUESTS, make_step

    startup.start_devices(cluster, ["auto"])
    strategy = parse_exchange("auto").open(cluster)
    with startup.start_loader(cluster, options.loaders) as loader:
        model, data = startup.model_on_data(cluster, loader, options)
        config = resolve(options, model, data.spec, cluster.size)
        batches = loader.stream(data.views["train"], config.sampler(cluster.rank))
        batches.start(range(1))
        optimizers, target = (
            make_optimizers(model, config),
            Target.of(config, jax.default_backend()),
        )
        functions = make_step(model, optimizers, strategy.rule, config, target)
        state = functions.completed(initial_state(cluster, model, data.spec, batches.peek(), 0))
        arguments = state, batches.peek(), np.zeros(len(REQUESTS), "f4")
        step = strategy.transport.trace(functions.train, *arguments, donate=True)
        state, *inputs = strategy.transport.place(arguments)
        for count in (3, options.steps):
            started = time.perf_counter()
            for _ in range(count):
                state, *_ = step(state, *inputs)
            jax.block_until_ready(state)
        cluster.say(str((time.perf_counter() - started) / count))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--loaders", default="8", help="processes a rank, for both")
    parser.add_argument("--resident", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.resident:
        return resident_step_seconds(args.resident)
    case, launcher = Case("resnet50", 224, 256 * args.gpus), mpirun(args.gpus)
    trainer = ours(case.model, "--exchange=nccl")
    with noise(case, STEPS) as options:
        options += ["--precision=bf16", "--loaders", args.loaders]
        own = step_seconds(launcher, trainer, options)
        command = [*launcher, sys.executable, __file__, "--resident", *trainer[2:], *options]
        resident = float(subprocess.check_output(command, timeout=1800).split()[-1])
        peer = step_seconds(launcher, ddp(case.model, "nhwc", "--gpu", "--compile"), options)
    print(f"bspmpi {case.batch / own:,.0f} images/s, PyTorch {case.batch / peer:,.0f}")
    return print(f"ratio {peer / own:.2f}; the card waits {1 - resident / own:.1%} of the time")


if __name__ == "__main__":
    main()
