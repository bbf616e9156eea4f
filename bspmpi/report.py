"""Write a page of charts on one run, or on several side by side. They may still be going."""

import sys
from collections.abc import Sequence

from bspmpi import cli
from bspmpi.options import ReportOptions


def main(arguments: Sequence[str] | None = None) -> int:
    def command() -> None:
        parser = cli.Parser("python -m bspmpi.report RUN...", __doc__, ReportOptions)
        options = ReportOptions.of(parser.given(arguments))
        from bspmpi.commands.report import report  # Late, so that --help is quick.

        report(options)

    return cli.run_alone(command)


if __name__ == "__main__":
    sys.exit(main())
