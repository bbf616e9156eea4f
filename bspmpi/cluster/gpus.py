"""Finds the GPUs that a process can use. One that is there but unusable is an error."""

import ctypes
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path

import jax

from bspmpi.errors import UsageError

OR_ON_CPUS = "To run on CPUs instead, set JAX_PLATFORMS=cpu."
WHICH_EXTRA = (
    "Install one of bspmpi's extras: cuda for driver 580 or later and a T4, an A100 or a newer "
    "card; cuda12 for an older driver or a V100."
)

_DEVICE_FILES = Path("/dev")
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # CUDA's statuses. Any other failure is a broken installation.
_SLURM_LISTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_SLURM_COUNTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_NODE", "SLURM_GPUS")


def usable_gpus(platforms: str | None) -> list[bytes]:
    """The visible GPUs, unless `platforms`, which is JAX's setting, asks for CPUs."""
    if platforms and platforms.split(",")[0] not in ("cuda", "gpu"):
        return []
    found = visible_gpus()
    if found and not jax_has_cuda():
        raise UsageError(f"there is a GPU, but JAX has no CUDA support. {WHICH_EXTRA} {OR_ON_CPUS}")
    if not found and (grant := _slurms_grant()):
        raise UsageError(
            f"Slurm granted GPUs ({grant}), but this process sees none. Start it with srun, pass "
            "srun --gpus-per-node, leave CUDA_VISIBLE_DEVICES as Slurm set it, and give a "
            f"container the GPUs. {OR_ON_CPUS}"
        )
    if not found and platforms:
        raise UsageError(f"JAX_PLATFORMS is {platforms}, but no GPU is visible. {OR_ON_CPUS}")
    return found


def jax_has_cuda() -> bool:
    return any("cuda" in plugin.name for plugin in entry_points(group="jax_plugins"))


def are_isolated(views: Sequence[tuple[str | None, list[bytes]]]) -> bool:
    """Whether Slurm has put a node's ranks in control groups that hide their GPUs from each other.

    Each view is a rank's CUDA_VISIBLE_DEVICES and its GPUs: the same numbers then name other cards.
    """
    numbers, cards = {view[0] for view in views}, {tuple(view[1]) for view in views}
    return "SLURM_JOB_ID" in os.environ and len(numbers) < len(cards)


def start_gpu() -> None:
    """Starts JAX and tries the GPU, since JAX may skip CUDA without a word, or fail only later."""
    with _held_back("jax._src.xla_bridge") as records:
        try:
            if jax.default_backend() == "gpu":
                jax.numpy.arange(2).sum().block_until_ready()
                return
            cause = "it found no /dev/nvidia* files, or it had already started on the CPU"
        except RuntimeError as error:
            # A plug-in's own failure is only logged, and what is raised says that it is missing.
            logged = (record.exc_info[1] for record in records if record.exc_info)
            cause = " ".join(str(next(logged, error)).split(" (set JAX_PLATFORMS")[0].split())
        records.clear()
    if "out of memory" in cause.lower().replace("_", " "):
        cure = "Another process holds its memory: see nvidia-smi."
    else:
        cure = WHICH_EXTRA
    raise UsageError(f"JAX cannot use the GPU: {cause.rstrip('.')}. {cure} {OR_ON_CPUS}")


def visible_gpus() -> list[bytes]:
    """An identity for each GPU that the driver shows this process, in CUDA's order."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        if not _has_card():
            return []
        raise UsageError(
            f"there is a GPU, but its driver's library does not load ({error}). Install the "
            "NVIDIA driver, or give the container its libraries (docker --gpus all, apptainer "
            f"--nv). {OR_ON_CPUS}"
        ) from None
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status == _STUB_LIBRARY and not _has_card():
        return []
    if status == _NO_DEVICE and _has_card():
        raise UsageError(
            "there is a GPU, but CUDA shows this process none. Check CUDA_VISIBLE_DEVICES, and "
            f"that a card in MIG mode has an instance. {OR_ON_CPUS}"
        )
    if status not in (0, _NO_DEVICE):
        raise UsageError(
            f"the NVIDIA driver does not start (CUDA error {status}), and nvidia-smi may say why. "
            "If its library and its kernel module do not match, reboot or reinstall the driver, "
            f"and keep other copies of libcuda.so.1 out of LD_LIBRARY_PATH. {OR_ON_CPUS}"
        )
    identities = []
    for index in range(count.value):
        device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetUuid_v2(uuid, device)
        identities.append(uuid.raw)
    return identities


def _has_card() -> bool:
    """Under Slurm, a node's cards are the job's only if they were granted."""
    is_ours = "SLURM_JOB_ID" not in os.environ or bool(_slurms_grant())
    return is_ours and any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def _slurms_grant() -> str:
    """The variable that says so. In a list, 0 is a GPU's number; a count may follow a type."""
    granted = [name for name in _SLURM_LISTS if os.environ.get(name)]
    granted += [x for x in _SLURM_COUNTS if os.environ.get(x, "").split(":")[-1] not in ("", "0")]
    return f"{granted[0]}={os.environ[granted[0]]}" if granted else ""


@contextmanager
def _held_back(name: str) -> Iterator[list[logging.LogRecord]]:
    """Yields the logger's records. Those that are left in the list are logged at the end."""
    logger, records = logging.getLogger(name), list[logging.LogRecord]()

    def hold(record: logging.LogRecord) -> bool:
        records.append(record)
        return False

    logger.addFilter(hold)
    try:
        yield records
    finally:
        logger.removeFilter(hold)
        for record in records:
            logger.handle(record)
