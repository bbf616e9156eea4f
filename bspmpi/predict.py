"""Print the likeliest classes of images, preprocessed as in training."""

import sys
from collections.abc import Sequence

from bspmpi import cli
from bspmpi.options import PredictOptions


def main(arguments: Sequence[str] | None = None) -> int:
    def command() -> None:
        parser = cli.Parser("python -m bspmpi.predict RUN FILES...", __doc__, PredictOptions)
        options = PredictOptions.of(parser.given(arguments))
        from bspmpi.commands.predict import predict  # Late, so that --help is quick.

        predict(options)

    return cli.run_alone(command)


if __name__ == "__main__":
    sys.exit(main())
