"""The moment at which torch makes a process group's backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from disttest import _backends
from disttest._torch import groups, hooks


class NewGroups:
    """The wrapper that can change the backend and tell of default groups."""

    def __init__(self, replacement: str | None = None) -> None:
        self.replacement = replacement
        """The backend that takes the place of the one which the program asks for."""
        self.before_default: Callable[[dist.Store, int, int], None] = lambda *_: None
        """Takes the store, this process's rank and the size."""
        self.after_default: Callable[[], None] = lambda: None
        self._replaced: str | None = None

    def install(self) -> str | None:
        """Returns the problem, if this torch has one."""
        groups.around_making(self._make)
        return hooks.MAKE_GROUP.problem

    def _make(self, make: Callable[..., Any], given: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if not _backends.named(asked := given["backend"]).has_peers:
            return make(**given)
        is_default = dist.group.WORLD is None and not given["global_ranks_in_group"]
        if is_default:
            self._replaced = asked
            self.before_default(given["store"], given["group_rank"], given["group_size"])
        # A group on gloo beside one on NCCL is for tensors on the CPU, and stays.
        if self.replacement and (asked == self._replaced or _backends.uses(asked, _backends.NCCL)):
            self._replace(given, dist.Backend(_backends.torch_name(self.replacement)))
        made = make(**given)
        if is_default:
            self.after_default()
        return made

    def _replace(self, given: dict[str, Any], backend: str) -> None:
        if backend != given["backend"]:
            given.update(backend=backend, backend_options=None)
            if not _backends.uses(backend, _backends.NCCL):
                given["device_id"] = None
