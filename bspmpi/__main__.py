"""`bspmpi COMMAND`, the same as `python -m bspmpi.COMMAND`."""

import importlib
import sys

from bspmpi.cli import refuse_without_mpi
from bspmpi.errors import UsageError, did_you_mean

COMMANDS = {
    "train": "train a model",
    "compare": "compare exchange strategies",
    "data": "prepare or inspect a data set",
    "models": "list the zoo",
    "evaluate": "measure a trained model",
    "predict": "classify images with a trained model",
    "export": "write a trained model's weights as safetensors",
    "report": "chart one or more runs, as a web page",
    "doctor": "check MPI, the devices and the transports",
}


def main() -> int:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        rows = "".join(f"\n  {name:10}{text}" for name, text in COMMANDS.items())
        print(f"usage: [mpirun -n N] bspmpi COMMAND [--help]\n{rows}")
        return 0
    if command not in COMMANDS:
        choices = f"{did_you_mean(command, COMMANDS)} Commands: {', '.join(COMMANDS)}."
        return refuse_without_mpi(UsageError(f"unknown command {command!r}.{choices}"))
    if "" not in sys.path:
        sys.path.append("")  # As under `python -m`, MODEL may be a module in this folder.
    module = "models.__main__" if command == "models" else command
    return int(importlib.import_module(f"bspmpi.{module}").main(arguments))


if __name__ == "__main__":
    sys.exit(main())
