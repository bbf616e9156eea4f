"""Train a model on all the ranks that mpirun started, or on one without it."""

import sys
from collections.abc import Sequence
from typing import Any

from bspmpi import cli
from bspmpi.cluster.signals import hold_warning
from bspmpi.options import TrainOptions
from bspmpi.training.fit import fit

STOPPED_EARLY = 75


def main(arguments: Sequence[str] | None = None) -> int:
    def train(**options: Any) -> int:
        return 0 if fit(**options).finished else STOPPED_EARLY

    hold_warning()
    parser = cli.Parser("[mpirun -n N] python -m bspmpi.train MODEL", __doc__, TrainOptions)
    return cli.run(parser, arguments, train)


if __name__ == "__main__":
    sys.exit(main())
