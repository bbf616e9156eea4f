"""`python -m bspmpi.models`."""

import functools
import sys

from bspmpi import cli

main = functools.partial(cli.run, "models")

if __name__ == "__main__":
    sys.exit(main())
