"""Write a trained model's weights as safetensors."""

import sys
from collections.abc import Sequence

from bspmpi import cli
from bspmpi.errors import UsageError
from bspmpi.options import ExportOptions


def main(arguments: Sequence[str] | None = None) -> int:
    def command() -> None:
        parser = cli.Parser("python -m bspmpi.export RUN OUT", __doc__, ExportOptions)
        options = ExportOptions.of(parser.given(arguments))
        if not (options.run and options.out):
            raise UsageError("name a RUN, and then the .safetensors file to write. See --help.")
        if options.out.exists() and not options.overwrite:
            raise UsageError(f"{options.out} is there already. Pass --overwrite, or another name.")
        from bspmpi.storage.weights import load  # Late, so that --help is quick.

        trained = load(options.run, best=options.best)
        trained.export(options.out, torch=options.torch)
        print(f"wrote {options.out}, from {trained.path}")

    return cli.run_alone(command)


if __name__ == "__main__":
    sys.exit(main())
