"""Look at a data set as training will see it, or convert one to a form that trains fast."""

import sys
from collections.abc import Sequence

from bspmpi import cli
from bspmpi.errors import UsageError
from bspmpi.options import InspectOptions, PrepareOptions

_INSPECT = "Say how a data set will be read and how fast, and draw some augmented samples."
_PREPARE = "Convert images, IDX, CIFAR, .npz or any data that bspmpi reads, to native HDF5."
_USAGE = f"""usage: python -m bspmpi.data inspect DATA [--help]
       python -m bspmpi.data prepare SOURCE OUT [--help]

inspect   {_INSPECT}
prepare   {_PREPARE}"""


def main(arguments: Sequence[str] | None = None) -> int:
    action, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    return cli.run_alone(lambda: _act(action, rest))


def _act(action: str, arguments: Sequence[str]) -> None:
    if action == "inspect":
        parser = cli.Parser("python -m bspmpi.data inspect DATA", _INSPECT, InspectOptions)
        looking = InspectOptions.of(parser.given(arguments))
        from bspmpi.commands.inspect import inspect  # Late, so that --help is quick.

        inspect(looking)
    elif action == "prepare":
        parser = cli.Parser("python -m bspmpi.data prepare SOURCE OUT", _PREPARE, PrepareOptions)
        making = PrepareOptions.of(parser.given(arguments))
        from bspmpi.commands.prepare import prepare

        prepare(making)
    elif action in ("-h", "--help"):
        print(_USAGE)
    else:
        raise UsageError(f"unknown action {action!r}. Choose inspect or prepare.")


if __name__ == "__main__":
    sys.exit(main())
