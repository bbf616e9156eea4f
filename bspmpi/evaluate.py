"""Measure a trained model on its validation data or on other data, on any number of ranks."""

import sys
from collections.abc import Sequence
from typing import Any

from bspmpi import cli
from bspmpi.cluster import join
from bspmpi.options import EvaluateOptions


def main(arguments: Sequence[str] | None = None) -> int:
    def command(**given: Any) -> int:
        options = EvaluateOptions.of(given)
        from bspmpi.commands.evaluate import evaluate  # Late, so that --help is quick.

        evaluate(join(), options)
        return 0

    parser = cli.Parser("[mpirun -n N] python -m bspmpi.evaluate RUN", __doc__, EvaluateOptions)
    return cli.run(parser, arguments, command)


if __name__ == "__main__":
    sys.exit(main())
