"""`python -m bspmpi.report`."""

import functools
import sys

from bspmpi import cli

main = functools.partial(cli.run, "report")

if __name__ == "__main__":
    sys.exit(main())
