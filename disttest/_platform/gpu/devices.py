"""The GPUs that this process may use."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from typing import Any

from disttest._platform.infrastructure import InfrastructureFailure

STATED_DEVICES_VARIABLE = "DISTTEST_GPUS"
_UUID_LENGTH = 96
_NO_PERMISSION = 4
_DRIVER_NOT_LOADED = 9


class NvmlError(InfrastructureFailure):
    """A failure of NVIDIA's management library, so that it is not known which GPUs there are."""

    def __init__(self, function: str, code: int, text: str) -> None:
        super().__init__(
            f"cannot list the GPUs: NVML's {function} says {text!r} (code {code}). Check that "
            f"nvidia-smi works, or state the GPUs' UUIDs in {STATED_DEVICES_VARIABLE}",
            "gpu",
        )
        self.lacks_driver = code == _DRIVER_NOT_LOADED
        """As on a machine with no GPU that runs an image made for GPUs."""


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
    _call(nvml, "nvmlInit_v2")
    try:
        count = ctypes.c_uint()
        _call(nvml, "nvmlDeviceGetCount_v2", ctypes.byref(count))
        return list(filter(None, (_uuid(nvml, index) for index in range(count.value))))
    finally:
        nvml.nvmlShutdown()


def _uuid(nvml: Any, index: int) -> str | None:
    handle, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(_UUID_LENGTH)
    # A scheduler's cgroup may deny some of the devices, and CUDA does not count those.
    arguments = (index, ctypes.byref(handle))
    if _call(nvml, "nvmlDeviceGetHandleByIndex_v2", *arguments, allowed=_NO_PERMISSION):
        return None
    _call(nvml, "nvmlDeviceGetUUID", handle, uuid, _UUID_LENGTH)
    return uuid.value.decode()


def _call(nvml: Any, function: str, *arguments: object, allowed: int = 0) -> int:
    code: int = getattr(nvml, function)(*arguments)
    if code not in (0, allowed):
        describe = getattr(nvml, "nvmlErrorString", None)
        if describe is not None:
            describe.restype = ctypes.c_char_p
        raise NvmlError(function, code, describe(code).decode() if describe else "error")
    return code


def other_kind() -> str | None:
    """The maker of the GPUs that this torch was built for, if it is not NVIDIA."""
    import torch

    if getattr(torch.version, "hip", None):
        return "AMD"
    return "Intel" if getattr(torch.version, "xpu", None) else None
