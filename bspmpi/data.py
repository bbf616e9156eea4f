"""`python -m bspmpi.data`."""

import functools
import sys

from bspmpi import cli

main = functools.partial(cli.run, "data")

if __name__ == "__main__":
    sys.exit(main())
