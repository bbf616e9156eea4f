"""`python -m bspmpi.predict`."""

import functools
import sys

from bspmpi import cli

main = functools.partial(cli.run, "predict")

if __name__ == "__main__":
    sys.exit(main())
