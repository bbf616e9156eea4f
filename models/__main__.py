"""Lists the zoo."""

import inspect
import sys
from collections.abc import Sequence

from bspmpi import cli, plugins
from bspmpi.models import ZOO
from bspmpi.options import Options


def main(arguments: Sequence[str] | None = None) -> int:
    def show() -> None:
        cli.Parser("python -m bspmpi.models", __doc__, Options).given(arguments)
        for name, reference in ZOO.items():
            build = plugins.load(reference)
            _, *options = inspect.signature(build).parameters.values()
            defaults = " ".join(f"{x.name}={x.default}" for x in options)
            print(f"{name:12} {inspect.getdoc(build)}{f' [{defaults}]' * bool(options)}")
        print("\nTrain one with: python -m bspmpi.train NAME [--set OPTION=VALUE]")

    return cli.run_alone(show)


if __name__ == "__main__":
    sys.exit(main())
