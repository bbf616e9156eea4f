"""Finds NVIDIA GPUs without starting JAX, which must first be told which one to take."""

import ctypes
import os
from importlib.metadata import entry_points


def visible_gpus() -> list[bytes]:
    """An identity for each GPU that this process can see, in CUDA's order."""
    platforms = os.environ.get("JAX_PLATFORMS")
    if platforms and platforms.split(",")[0] not in ("cuda", "gpu"):
        return []
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []
    identities = []
    for index in range(count.value):
        device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetUuid_v2(uuid, device)
        identities.append(uuid.raw)
    return identities


def jax_has_cuda() -> bool:
    return any("cuda" in plugin.name for plugin in entry_points(group="jax_plugins"))
