"""What the commands share: parsing options, and ending the job on any failure."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from bspmpi.cluster import join
from bspmpi.cluster.launcher import launched_rank
from bspmpi.cluster.signals import heed_signals
from bspmpi.errors import JobError, UsageError, did_you_mean
from bspmpi.options import JobOptions, Options, flag, start_up_timeout

_RANK_ZERO_HEAD_START_SECONDS = 2


class Parser(argparse.ArgumentParser):
    """Gives only the options that were typed, as text. `Options.checked` converts them."""

    def __init__(self, usage: str, description: str | None, options: type[Options]) -> None:
        super().__init__(
            usage=f"{usage} [options]",
            description=description,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        groups: dict[str, Any] = {}
        for name, facts in options.declared().items():
            kind, default, text = options.type_of(name), getattr(options, name, None), facts.help
            if type(default) in (int, float, str):
                text += f" (default: {default})"
            if not facts.group:
                count = "*" if kind is tuple else "?"
                self.add_argument(name, nargs=count, metavar=facts.metavar, help=text)
                continue
            if facts.group not in groups:
                groups[facts.group] = self.add_argument_group(facts.group)
            form: dict[str, Any] = {"metavar": facts.metavar or "|".join(facts.choices)}
            if kind is bool:
                form = {
                    "action": "store_true" if default is False else argparse.BooleanOptionalAction
                }
            elif kind is tuple:
                form.update(nargs="+", action="extend")
            elif kind is dict:
                form.update(action="append")
            groups[facts.group].add_argument(flag(name), help=text, **form)
        if issubclass(options, JobOptions):
            self.add_argument("--config", metavar="FILE.toml", help="the command line wins over it")

    def given(self, arguments: Sequence[str] | None) -> dict[str, Any]:
        known, extra = self.parse_known_intermixed_args(arguments)
        if extra:
            nearest = did_you_mean(extra[0].split("=")[0], self._option_string_actions)
            raise UsageError(f"unknown option {extra[0]}.{nearest} See --help.")
        return vars(known)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")

    def print_help(self, file: Any = None) -> None:
        if launched_rank() == 0:
            super().print_help(file)


def run(
    parser: Parser,
    arguments: Sequence[str] | None,
    command: Callable[..., int],
    patience: float | None = None,
) -> int:
    """Runs `command(**options)` on this rank, and gives its exit status."""
    misuse, timeout = None, None
    try:
        given = parser.given(arguments)
        timeout = start_up_timeout(given.get("config"), given)
    except UsageError as error:
        misuse = error
    try:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # No traceback from inside an import.
        cluster = join(timeout or patience)
    except JobError as error:
        return refuse_without_mpi(misuse or error)
    heed_signals(cluster.watchdog)
    cluster.watchdog.in_command = True
    try:
        if misuse:
            raise misuse
        status = command(**given)
        cluster.watchdog.at("exiting")
        _drop_unwritable_output()
        return status
    except BaseException as error:
        cluster.watchdog.fail(error)


def _drop_unwritable_output() -> None:
    """Python would try to flush it at exit, and then replace the exit status with 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def run_alone(work: Callable[[], None]) -> int:
    """For one process's work, which needs no MPI, even under mpirun."""
    if launched_rank() != 0:
        return 0
    try:
        work()
    except JobError as error:
        return refuse_without_mpi(error)
    except KeyboardInterrupt:
        return refuse_without_mpi(JobError("interrupted."))
    except BrokenPipeError:  # The reader, `head` say, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def refuse_without_mpi(error: JobError) -> int:
    if launched_rank() == 0:
        print(f"error: {error}", file=sys.stderr)
    else:  # The launcher kills the rest as soon as one process fails.
        time.sleep(_RANK_ZERO_HEAD_START_SECONDS)
    return error.status
