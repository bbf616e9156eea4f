"""`python -m bspmpi.evaluate`."""

import functools
import sys

from bspmpi import cli

main = functools.partial(cli.run, "evaluate")

if __name__ == "__main__":
    sys.exit(main())
