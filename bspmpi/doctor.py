"""Check this machine, or under mpirun the whole job, and say how to mend what is wrong."""

import sys
from collections.abc import Sequence
from typing import Any

from bspmpi import cli
from bspmpi.cluster import join
from bspmpi.options import DoctorOptions


def main(arguments: Sequence[str] | None = None) -> int:
    def command(**given: Any) -> int:
        cluster = join(DoctorOptions.of(given).stall_timeout)
        from bspmpi.commands.doctor import examine  # Late, so that --help is quick.

        return int(not examine(cluster))

    parser = cli.Parser("[mpirun -n N] python -m bspmpi.doctor", __doc__, DoctorOptions)
    return cli.run(parser, arguments, command, DoctorOptions.stall_timeout)


if __name__ == "__main__":
    sys.exit(main())
