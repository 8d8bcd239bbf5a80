"""The GPUs that this process may use."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping

STATED_DEVICES_VARIABLE = "DISTTEST_GPUS"
_UUID_LENGTH = 96


def visible(variables: Mapping[str, str] = os.environ) -> list[str]:
    """The UUIDs of the devices that CUDA_VISIBLE_DEVICES allows, read as CUDA reads it."""
    stated = variables.get(STATED_DEVICES_VARIABLE)
    installed = _installed() if stated is None else [name for name in stated.split(",") if name]
    allowed = variables.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return installed
    found: list[str] = []
    for entry in map(str.strip, allowed.split(",")):
        if entry.isdecimal():
            matches = installed[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-"):
            matches = [entry]
        else:
            matches = [uuid for uuid in installed if entry and uuid.startswith(entry)]
            matches = [entry] if entry in matches else matches
        if len(matches) != 1 or matches[0] in found:
            break  # CUDA ignores all from the first bad entry on.
        found += matches
    return found


def _installed() -> list[str]:
    """Asks NVML, which unlike CUDA leaves the process fit to fork. It lists by PCI bus."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return []
    if nvml.nvmlInit_v2() != 0:
        return []
    uuids = []
    count = ctypes.c_uint()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        handle, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(_UUID_LENGTH)
        # A scheduler's cgroup may deny some of the devices, and CUDA does not count those.
        is_allowed = nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) == 0
        if is_allowed and nvml.nvmlDeviceGetUUID(handle, uuid, _UUID_LENGTH) == 0:
            uuids.append(uuid.value.decode())
    nvml.nvmlShutdown()
    return uuids
