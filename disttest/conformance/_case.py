"""What the topics share: the groups under test, their tensors and an out-of-band sync."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import os
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import torch
import torch.distributed as dist

from disttest import _backends
from disttest._testing.dist_case import DistTestCase

_P = ParamSpec("_P")

# The launcher's timeout ends a stuck case, and explains it; the store's must not come first.
_SYNC_TIMEOUT = datetime.timedelta(days=1)


class Scope(enum.Enum):
    """Which group a case runs on."""

    WORLD = "the default group"
    FULL = "a new group of all ranks"
    SUB = "a new group of ranks 1 and 2"
    PAIR = "SUB, or ranks 0 and 1 in a world of two"


@dataclasses.dataclass(frozen=True)
class GroupView:
    """One rank's view of the group under test. All ranks here are global ranks."""

    handle: dist.ProcessGroup | None
    """None for the default group."""
    members: list[int]
    rank: int
    device: torch.device

    @property
    def others(self) -> list[int]:
        return [member for member in self.members if member != self.rank]

    def cube(self, side: int, value: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.full((side, side, side), value, dtype=dtype, device=self.device)

    def wait_for_device(self) -> None:
        """A call on GPU tensors returns once its work is queued, not once it is done."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


class ConformanceCase(DistTestCase):
    """The base of the topics."""

    def setUp(self) -> None:
        super().setUp()
        self.require_world_size(2)
        if self.world.device.type == "cuda":
            torch.cuda.set_device(self.world.device)
        self._store = self.side_store("sync")
        self._store.set_timeout(_SYNC_TIMEOUT)
        self._exchanges = 0
        # The store's last user removes its file, which must happen while the folder exists.
        self.addCleanup(delattr, self, "_store")

    @property
    def transport(self) -> str:
        """The name of the backend that carries this rank's tensors."""
        by_device = dict(entry.split(":") for entry in dist.get_backend_config().split(","))
        return by_device.get(self.world.device.type, "")

    @property
    def has_nccl_rules(self) -> bool:
        return _backends.named(self.transport).is_ordered

    def require_world_size(self, size: int) -> None:
        if self.world.size < size:
            self.skipTest(f"needs {size} or more ranks, and the world has {self.world.size}")

    def require_gpu(self) -> None:
        if self.world.device.type != "cuda":
            self.skipTest(f"needs GPU tensors, and {self.world.backend} runs with CPU tensors")

    def side_store(self, name: str) -> dist.Store:
        """A store of this test's own. Nodes may share no folder, so they use the launcher's."""
        if self.world.nodes == 1:
            return dist.FileStore(str(self.world.tmp_path / name), self.world.size)
        held = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        return dist.PrefixStore(f"{self.id()} {name}", held)

    def announce(self, event: str) -> None:
        """Once this returns, `has_happened` is true on every rank."""
        self._store.add(event, 1)

    def has_happened(self, event: str) -> bool:
        return bool(self._store.check([event]))

    def exchange(self, value: str) -> list[str]:
        """Every rank's value, in rank order, passed without the backend under test."""
        self._exchanges += 1
        keys = [f"{self._exchanges}/{rank}" for rank in range(self.world.size)]
        self._store.set(keys[self.rank], value)
        return [self._store.get(key).decode() for key in keys]

    def sync(self) -> None:
        """A barrier that does not use the backend under test."""
        self.exchange("here")

    def make_group(self, scope: Scope, timeout: datetime.timedelta | None = None) -> GroupView:
        """All ranks call this, members or not."""
        if scope is Scope.SUB:
            self.require_world_size(3)
        members = list(range(self.world.size))
        handle = None
        # Connecting counts against the group's timeout, so the ranks start together.
        self.sync()
        if scope is Scope.FULL:
            handle = dist.new_group(timeout=timeout)
        elif scope is not Scope.WORLD:
            members = [1, 2] if self.world.size > 2 else [0, 1]
            handle = dist.new_group(members, timeout=timeout)
        return GroupView(handle, members, self.rank, self.world.device)

    def release(self, group: GroupView) -> None:
        """Waits for all ranks, then destroys the group unless it is the default one.

        This is no tearDown, since a rank that failed must report at once: its peers may be waiting
        for it in a collective, and would never come to the sync.
        """
        group.wait_for_device()
        self.sync()
        if group.handle is not None:
            dist.destroy_process_group(group.handle)

    def check(
        self,
        scope: Scope,
        procedure: Callable[Concatenate[ConformanceCase, GroupView, _P], None],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> None:
        """Runs the procedure on the members of a group, while the other ranks wait."""
        group = self.make_group(scope)
        if self.rank in group.members:
            procedure(self, group, *args, **kwargs)
        self.release(group)
