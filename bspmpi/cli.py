"""The commands: parsing their options, running them, and ending the job on any failure."""

import argparse
import os
import re
import signal
import sys
import time
from collections.abc import Sequence
from types import UnionType
from typing import Any, NamedTuple, NoReturn

from bspmpi import plugins
from bspmpi.cluster import join
from bspmpi.cluster.launcher import launched_rank
from bspmpi.cluster.signals import heed_signals, hold_warning
from bspmpi.errors import JobError, UsageError, did_you_mean
from bspmpi.options import (
    CompareOptions,
    DoctorOptions,
    EvaluateOptions,
    ExportOptions,
    InspectOptions,
    JobOptions,
    Options,
    PredictOptions,
    PrepareOptions,
    ReportOptions,
    TrainOptions,
    flag,
    start_up_timeout,
)

_RANK_ZERO_HEAD_START_SECONDS = 2
_GPUS = r"(?i)[a-z]\d+(-\d+)?$|[\w-]+:\d"


class _Command(NamedTuple):
    function: str  # It is imported late, so that --help is quick and MPI has been checked for.
    options: type[Options]
    operands: str
    summary: str
    on_all_ranks: bool = False


_COMMANDS = {
    "train": _Command(
        "bspmpi.training.fit:command", TrainOptions, "MODEL",
        "Train a model on all the ranks that mpirun started, or on one without it.", True,
    ),
    "compare": _Command(
        "bspmpi.commands.compare:compare", CompareOptions, "MODEL",
        "Compare exchange strategies in one launch, from the same weights and batches.", True,
    ),
    "evaluate": _Command(
        "bspmpi.commands.evaluate:evaluate", EvaluateOptions, "RUN",
        "Measure a trained model on its own data or on other data.", True,
    ),
    "predict": _Command(
        "bspmpi.commands.predict:predict", PredictOptions, "RUN FILES...",
        "Print the likeliest classes of samples, preprocessed as in training.",
    ),
    "export": _Command(
        "bspmpi.storage.weights:export", ExportOptions, "RUN OUT",
        "Write a trained model's weights as safetensors.",
    ),
    "report": _Command(
        "bspmpi.reports.page:report", ReportOptions, "RUN...",
        "Write a page of charts on one or more runs, which may still be going.",
    ),
    "data inspect": _Command(
        "bspmpi.commands.inspect:inspect", InspectOptions, "DATA",
        "Say how a data set will be read and how fast, and draw some samples.",
    ),
    "data prepare": _Command(
        "bspmpi.commands.prepare:prepare", PrepareOptions, "SOURCE OUT",
        "Convert image folders, other formats or any data that bspmpi reads to native HDF5.",
    ),
    "models": _Command("bspmpi.models:list_zoo", Options, "", "List the zoo."),
    "doctor": _Command(
        "bspmpi.commands.doctor:doctor", DoctorOptions, "",
        "Check this machine, or under mpirun the whole job, and say how to mend it.", True,
    ),
}  # fmt: skip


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
            elif kind is UnionType:  # a flag that may take a value
                form.update(nargs="?", const=True)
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
        given = vars(known)
        target = given.get("dry_run")
        if isinstance(target, str) and "model" not in given and not re.match(_GPUS, target):
            given |= {"model": target, "dry_run": True}  # as in `--dry-run resnet50`
        return given

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")

    def print_help(self, file: Any = None) -> None:
        if launched_rank() == 0:
            super().print_help(file)


def main() -> int:
    """`bspmpi COMMAND`."""
    name, *arguments = sys.argv[1:] or ["--help"]
    if "" not in sys.path:
        sys.path.append("")  # As under `python -m`, MODEL may be a module in this folder.
    return run(name, arguments)


def run(name: str, arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and gives its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if name == "data":
        name = f"data {arguments.pop(0) if arguments else '--help'}"
    if name.endswith(("-h", "--help")):
        shown = [x for x in _COMMANDS if x.startswith(name.rpartition(" ")[0])]
        rows = "".join(f"\n  {x:14}{_COMMANDS[x].summary}" for x in shown)
        print(f"usage: [mpirun -n N] bspmpi COMMAND [--help]\n{rows}")
        return 0
    if name not in _COMMANDS:
        choices = f"{did_you_mean(name, _COMMANDS)} Commands: {', '.join(_COMMANDS)}."
        return _refuse_without_mpi(UsageError(f"unknown command {name!r}.{choices}"))
    command = _COMMANDS[name]
    launcher = "[mpirun -n N] " if command.on_all_ranks else ""
    usage = f"{launcher}python -m bspmpi.{name} {command.operands}".rstrip()
    parser = Parser(usage, command.summary, command.options)
    if command.on_all_ranks:
        return _run_on_all_ranks(command, parser, arguments)
    return _run_alone(command, parser, arguments)


def _run_on_all_ranks(command: _Command, parser: Parser, arguments: Sequence[str]) -> int:
    if command.options is TrainOptions:
        hold_warning()
    misuse, timeout = None, None
    try:
        given = parser.given(arguments)
        timeout = start_up_timeout(given.get("config"), given)
    except UsageError as error:
        misuse = error
    try:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # No traceback from inside an import.
        cluster = join(timeout or getattr(command.options, "stall_timeout", None))
    except JobError as error:
        return _refuse_without_mpi(misuse or error)
    heed_signals(cluster.watchdog)
    cluster.watchdog.in_command = True
    try:
        if misuse:
            raise misuse
        # With a config file, the command itself puts the options together.
        is_layered = issubclass(command.options, JobOptions)
        status = plugins.load(command.function)(
            cluster, given if is_layered else command.options.of(given)
        )
        cluster.watchdog.at("exiting")
        # Once one rank exits with 75, Slurm may signal the rest, whose deaths would outrank it.
        # None exits before all have come this far, since they meet once more at exit.
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)
        _drop_unwritable_output()
        return int(status or 0)
    except BaseException as error:
        cluster.watchdog.fail(error)


def _run_alone(command: _Command, parser: Parser, arguments: Sequence[str]) -> int:
    """One process does the work, with no MPI, even under mpirun."""
    if launched_rank() != 0:
        return 0
    try:
        options = command.options.of(parser.given(arguments))
        plugins.load(command.function)(options)
    except JobError as error:
        return _refuse_without_mpi(error)
    except KeyboardInterrupt:
        return _refuse_without_mpi(JobError("interrupted."))
    except BrokenPipeError:  # The reader, `head` say, has seen enough.
        _drop_unwritable_output()
    return 0


def _drop_unwritable_output() -> None:
    """Python would try to flush it at exit, and then replace the exit status with 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _refuse_without_mpi(error: JobError) -> int:
    if launched_rank() == 0:
        print(f"error: {error}", file=sys.stderr)
    else:  # The launcher kills the rest as soon as one process fails.
        time.sleep(_RANK_ZERO_HEAD_START_SECONDS)
    return error.status
