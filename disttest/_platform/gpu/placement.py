"""Puts ranks on leased devices, sharing them if there are too few."""

from __future__ import annotations

import dataclasses
import os
import shutil
from collections.abc import Sequence

_SMALL_SHARED_MEMORY = 256 * 2**20


@dataclasses.dataclass(frozen=True)
class Placement:
    """The device of each rank."""

    devices: Sequence[str]
    size: int

    @property
    def is_shared(self) -> bool:
        return len(self.devices) < self.size

    @property
    def note(self) -> str | None:
        count = len(self.devices)
        shared = f"{self.size} ranks shared {count} {'GPU' if count == 1 else 'GPUs'}"
        return shared if self.is_shared else None

    def index(self, rank: int) -> int:
        return rank % len(self.devices)

    def variables(self, rank: int) -> dict[str, str]:
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(self.devices)}
        if self.is_shared:
            # NCCL refuses two ranks on one device, unless it takes them to be on separate hosts.
            variables |= {
                "NCCL_HOSTID": f"disttest-{os.getpid()}-{rank}",
                "NCCL_IB_DISABLE": "1",
                "LOCAL_RANK": str(self.index(rank)),
                "LOCAL_WORLD_SIZE": str(len(self.devices)),
            }
        return variables


def devices_needed(size: int, available: int, share: bool | None) -> int:
    """More than are available if the run cannot be placed."""
    if share is None:
        return max(1, min(size, available))
    return 1 if share else size


def shortage(backend: str, needed: int, available: int) -> str:
    if available:
        return (
            f"backend {backend} needs {needed} GPUs, one for each rank, but only {available} can "
            "be seen. Use a larger machine, or share one GPU: the _1gpu targets, or --share-gpu"
        )
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    hint = "" if setting is None else f" (CUDA_VISIBLE_DEVICES is {setting!r})"
    return (
        f"backend {backend} needs a GPU, but none can be seen{hint}. Run on a machine where "
        "nvidia-smi lists one, or use the gloo backend"
    )


def shared_memory_note(failure_text: str, folder: str = "/dev/shm") -> str | None:
    """NCCL says only that a system call failed when its shared memory runs out."""
    if "nccl" not in failure_text.lower() or not os.path.isdir(folder):
        return None
    size = shutil.disk_usage(folder).total
    if size >= _SMALL_SHARED_MEMORY and "/dev/shm/nccl" not in failure_text:
        return None
    return (
        f"/dev/shm holds {size // 2**20} MiB, which may be too little for NCCL. Enlarge it "
        "(docker run --shm-size=1g), or set NCCL_SHM_DISABLE=1"
    )
