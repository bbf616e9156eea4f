"""`python -m bspmpi.compare`."""

import functools
import sys

from bspmpi import cli

main = functools.partial(cli.run, "compare")

if __name__ == "__main__":
    sys.exit(main())
