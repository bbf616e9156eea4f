"""Compare exchange strategies in one launch, from the same weights and batches."""

import sys
from collections.abc import Sequence
from typing import Any

from bspmpi import cli
from bspmpi.cluster import join
from bspmpi.options import CompareOptions


def main(arguments: Sequence[str] | None = None) -> int:
    def command(config: str | None = None, **given: Any) -> int:
        from bspmpi.commands.compare import (
            compare,
        )  # It needs MPI, which `cli.run` has checked for.

        compare(join(), config, given)
        return 0

    parser = cli.Parser("mpirun -n N python -m bspmpi.compare MODEL", __doc__, CompareOptions)
    return cli.run(parser, arguments, command)


if __name__ == "__main__":
    sys.exit(main())
