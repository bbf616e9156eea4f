"""What the launcher's environment says before MPI has started, and starting MPI."""

import ctypes
import math
import os
import re
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bspmpi.errors import UsageError

DEFAULT_STALL_TIMEOUT = 600.0
_TICK_SECONDS = 0.1
_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpirun",
    "MPI_LOCALNRANKS": "MPICH's mpirun (Hydra)",
    "SLURM_STEP_NUM_TASKS": "Slurm's srun",
    "PMI_SIZE": "a PMI launcher",
}
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_SIZE_VARIABLES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
# Left to themselves, MPI's network layers listen on every interface.
_INTERFACE_VARIABLES = ("UCX_NET_DEVICES", "FI_TCP_IFACE", "OMPI_MCA_btl_tcp_if_include")
_PREFIXES = ("PMI_", "PMIX_", "OMPI_", "HYDRA_", "HYDI_", "MPI_LOCAL", "PRTE_")


def launched_rank() -> int:
    return _first_of(_RANK_VARIABLES, default=0)


def environment_for_children() -> dict[str, str]:
    """Without the launcher's variables, by which a child would pass for a rank."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_PREFIXES)}


def launcher_name() -> str:
    """Empty if no launcher started this process."""
    return next((name for variable, name in _LAUNCHERS.items() if variable in os.environ), "")


def library_name() -> str:
    from mpi4py import MPI

    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


@contextmanager
def start_up_deadline(seconds: float) -> Iterator[list[str]]:
    """Yields the phases so far. Ranks cannot talk yet, so the launcher has to end the rest."""
    phases, joined = ["MPI_Init"], threading.Event()

    def watch() -> None:
        # Higher ranks hold back, so that one reports.
        left = seconds + math.log2(launched_rank() + 1)
        while left > 0:  # By ticks, since the clock runs on while the job is suspended.
            if joined.wait(_TICK_SECONDS):
                return
            left -= _TICK_SECONDS
        print(
            f"error: rank {launched_rank()} on {socket.gethostname()} waited over {seconds:g} s "
            f"at start-up, in {phases[-1]}, for a rank that never joined. Check that every host "
            "runs the same command and can reach the others, or raise --stall-timeout.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)

    threading.Thread(target=watch, name="start-up", daemon=True).start()
    try:
        yield phases
    finally:
        joined.set()


def start_mpi() -> None:
    if _on_one_host():
        for name in _INTERFACE_VARIABLES:
            os.environ.setdefault(name, "lo")
    import mpi4py

    mpi4py.rc(initialize=False, finalize=True)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        raise UsageError(
            "found no MPI library. Run `pip install mpich`, or load your cluster's MPI module."
        ) from None
    # This pair would crash in MPI_Init.
    clash = "OMPI_COMM_WORLD_SIZE" in os.environ and MPI.get_vendor()[0] == "MPICH"
    if not (clash or MPI.Is_initialized()):
        # mpi4py's own call keeps the GIL, so that no timer could end a wait for a missing rank.
        granted = ctypes.byref(ctypes.c_int())
        ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, granted)
        for comm in (MPI.COMM_WORLD, MPI.COMM_SELF):
            comm.Set_errhandler(MPI.ERRORS_RETURN)
    # What is typed into `srun --pty bash` is no task of that step.
    in_a_shell = "srun" in launcher_name() and "SLURM_PTY_PORT" in os.environ
    launched = 1 if in_a_shell else _first_of(_SIZE_VARIABLES, default=1)
    if clash or (launched > 1 and MPI.COMM_WORLD.size == 1):
        advice = "Use the mpirun that came with that library: see `which -a mpirun`"
        if "srun" in launcher_name():
            advice = "Pass srun the --mpi=pmi2 or --mpi=pmix that this library speaks"
        raise UsageError(
            f"{launcher_name()} started this job, but Python loaded {library_name()}, to which "
            f"each process is a job of its own. {advice}."
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise UsageError("this MPI library lacks MPI_THREAD_MULTIPLE. Use a build that has it.")


def unlink_mpich_memory() -> None:
    """Call it once all ranks have met. MPICH 5 leaves named memory behind a kill or an abort."""
    maps = Path("/proc/self/maps").read_bytes()
    for name in set(re.findall(rb"/dev/shm/mpich_shm_\w+$", maps, re.MULTILINE)):
        Path(name.decode()).unlink(missing_ok=True)


def _on_one_host() -> bool:
    """False where the launcher does not say."""
    if not launcher_name() and "PMIX_RANK" not in os.environ:
        return True
    return _first_of(_LOCAL_SIZE_VARIABLES, default=0) == _first_of(_SIZE_VARIABLES, default=1)


def _first_of(variables: tuple[str, ...], default: int) -> int:
    return next((int(os.environ[name]) for name in variables if name in os.environ), default)
