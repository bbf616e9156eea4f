"""`python -m bspmpi.export`."""

import functools
import sys

from bspmpi import cli

main = functools.partial(cli.run, "export")

if __name__ == "__main__":
    sys.exit(main())
