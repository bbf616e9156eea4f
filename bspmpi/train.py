"""`python -m bspmpi.train`."""

import functools
import sys

from bspmpi import cli

main = functools.partial(cli.run, "train")

if __name__ == "__main__":
    sys.exit(main())
