"""`bspmpi COMMAND`, the same as `python -m bspmpi.COMMAND`."""

import sys

from bspmpi.cli import main

if __name__ == "__main__":
    sys.exit(main())
