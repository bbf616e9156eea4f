"""`python -m bspmpi.doctor`."""

import functools
import sys

from bspmpi import cli

main = functools.partial(cli.run, "doctor")

if __name__ == "__main__":
    sys.exit(main())
