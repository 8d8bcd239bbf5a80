"""The GPUs that this process may use."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from disttest._platform.infrastructure import InfrastructureFailure, require_package

STATED_DEVICES_VARIABLE = "DISTTEST_GPUS"


class NvmlError(InfrastructureFailure):
    """A failure of NVIDIA's management library, so that it is not known which GPUs there are."""

    def __init__(self, error: Any, lacks_driver: bool) -> None:
        super().__init__(
            f"cannot list the GPUs: NVML says {str(error)!r} (code {error.value}). Check that "
            f"nvidia-smi works, or state the GPUs' UUIDs in {STATED_DEVICES_VARIABLE}",
            "gpu",
        )
        self.lacks_driver = lacks_driver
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
    require_package("pynvml", "nvidia-ml-py")
    import pynvml

    found = []
    try:
        with contextlib.ExitStack() as session:
            pynvml.nvmlInit()
            session.callback(pynvml.nvmlShutdown)
            for index in range(pynvml.nvmlDeviceGetCount()):
                # A scheduler's cgroup may deny some of the devices, and CUDA does not count those.
                with contextlib.suppress(pynvml.NVMLError_NoPermission):
                    found.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
    except pynvml.NVMLError_LibraryNotFound:
        return []
    except pynvml.NVMLError as error:
        raise NvmlError(error, error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED) from None
    return found


def other_kind() -> str | None:
    """The maker of the GPUs that this torch was built for, if it is not NVIDIA."""
    import torch

    if getattr(torch.version, "hip", None):
        return "AMD"
    return "Intel" if getattr(torch.version, "xpu", None) else None
