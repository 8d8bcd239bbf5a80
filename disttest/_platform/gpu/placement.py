"""Puts ranks on leased devices, sharing them if there are too few."""

from __future__ import annotations

import os
import shutil
import socket
from collections.abc import Sequence

from disttest._frozen import frozen
from disttest._protocol.places import Place

SHARING_VARIABLE = "DISTTEST_SHARES_GPU"
"""Tells `spawn` that its ranks will have to share a device."""
OWN_CHOICE_NOTE = (
    "this test chooses its devices itself, and has fewer GPUs than ranks. Its ranks can share one "
    "if they take `rank % torch.cuda.device_count()`, and are started by one of torch's test "
    "classes or by disttest.spawn. Others each need an NCCL_HOSTID of their own"
)
_SMALL_SHARED_MEMORY = 256 * 2**20


@frozen
class Placement:
    """The device of each rank on one host."""

    devices: Sequence[str]
    size: int
    nodes: int = 1
    """Simulated ones, each of which sees only its own devices."""

    @property
    def is_shared(self) -> bool:
        return len(self.devices) < self.size

    @property
    def note(self) -> str | None:
        count = len(self.devices)
        shared = f"{self.size} ranks shared {count} {'GPU' if count == 1 else 'GPUs'}"
        return shared if self.is_shared else None

    def index(self, place: Place) -> int:
        """Among the devices that the rank sees. NCCL's barrier guesses the same."""
        visible = self._visible(place)
        return (place.rank if self.is_shared else place.local_rank) % len(visible)

    def variables(self, place: Place) -> dict[str, str]:
        visible = self._visible(place)
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(visible)}
        if self.is_shared or self._has_slices:
            variables["LOCAL_RANK"] = str(self.index(place))
            variables["LOCAL_WORLD_SIZE"] = str(len(visible))
            return variables | as_host_of_its_own(f"rank-{place.rank}")
        return variables | (as_host_of_its_own(f"node-{place.node}") if self.nodes > 1 else {})

    def variables_for_own_choice(self, place: Place, starts_ranks: bool) -> dict[str, str]:
        """For a rank of one of torch's classes, or a process that `starts_ranks` of its own."""
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(self.devices)}
        if not self.is_shared:
            return variables
        sharing = (
            {SHARING_VARIABLE: "1"} if starts_ranks else as_host_of_its_own(f"rank-{place.rank}")
        )
        return variables | sharing

    @property
    def _has_slices(self) -> bool:
        """A process can use only one MIG slice, and NCCL takes two of one GPU for one device."""
        return any(device.startswith("MIG-") for device in self.devices)

    def _visible(self, place: Place) -> Sequence[str]:
        count, node = len(self.devices), place.node if self.nodes > 1 else 0
        first = node * count // self.nodes
        own = self.devices[first : max(first + 1, (node + 1) * count // self.nodes)]
        return [own[place.local_rank % len(own)]] if self._has_slices else own


def as_host_of_its_own(name: str) -> dict[str, str]:
    """NCCL refuses two ranks on one device, unless it takes them to be on separate hosts."""
    host = f"disttest-{socket.gethostname()}-{os.getpid()}-{name}"
    return {"NCCL_HOSTID": host, "NCCL_IB_DISABLE": "1"}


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
        f"backend {backend} needs a GPU, but none can be seen{hint}. Only NVIDIA's are supported. "
        "Run on a machine where nvidia-smi lists one, or use the backend gloo or nccl_sim"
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
