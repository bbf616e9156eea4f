"""What the launcher's environment says before MPI has started, and starting MPI."""

import os

from bspmpi.errors import UsageError

_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_LOCAL_SIZE_VARIABLES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
# Left to themselves, MPI's network layers listen on every interface.
_INTERFACE_VARIABLES = ("UCX_NET_DEVICES", "FI_TCP_IFACE", "OMPI_MCA_btl_tcp_if_include")
_PREFIXES = ("PMI_", "PMIX_", "OMPI_", "HYDRA_", "HYDI_", "MPI_LOCAL", "PRTE_")


def launched_rank() -> int:
    return _first_of(_RANK_VARIABLES, default=0)


def environment_for_children() -> dict[str, str]:
    """Without the launcher's variables, by which a child would pass for a rank."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_PREFIXES)}


def start_mpi() -> None:
    if _on_one_host():
        for name in _INTERFACE_VARIABLES:
            os.environ.setdefault(name, "lo")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        raise UsageError(
            "found no MPI library. Run `pip install mpich`, or load your cluster's MPI module."
        ) from None
    launched = _first_of(_SIZE_VARIABLES, default=1)
    if launched > 1 and MPI.COMM_WORLD.size == 1:
        raise UsageError(
            f"the launcher started {launched} processes, but {MPI.get_vendor()[0]}, the library "
            "that Python loaded, sees each as a job of its own. Use that library's mpirun."
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise UsageError("this MPI library lacks MPI_THREAD_MULTIPLE. Use a build that has it.")


def _on_one_host() -> bool:
    """False where the launcher does not say."""
    if not any(name in os.environ for name in (*_RANK_VARIABLES, "SLURM_STEP_ID")):
        return True
    return _first_of(_LOCAL_SIZE_VARIABLES, default=0) == _first_of(_SIZE_VARIABLES, default=1)


def _first_of(variables: tuple[str, ...], default: int) -> int:
    return next((int(os.environ[name]) for name in variables if name in os.environ), default)
