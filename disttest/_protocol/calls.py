"""The description of a collective, a send or a receive, as one rank issued it."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

SEND = "send"
RECV = "recv"
NEW_GROUP = "new_group"
_LONGEST_PATH = 100


class Site(NamedTuple):
    """A line of the user's code."""

    path: str
    line: int

    def __str__(self) -> str:
        """A very long path is cut short, or it would crowd the cause out of a first line."""
        path = self.path
        if len(path) > _LONGEST_PATH:
            path = "/".join(["...", *path.split("/")[-3:]])
        return f"{path}:{self.line}"


class Group(NamedTuple):
    """One queue of operations: a process group has one for each of its backends."""

    name: str
    members: tuple[int, ...]
    backend: str
    is_default: bool = False


@dataclasses.dataclass(frozen=True)
class Call:
    """Ranks are numbered as in the default group."""

    operation: str
    family: str
    """Operations of one family can meet each other, as all_gather and all_gather_into_tensor do."""
    group: Group | None
    """None if the members cannot be told, and so nothing can be matched."""
    site: Site | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    counts: tuple[int, ...] | None = None
    """The element counts on which the ranks must agree; None if they may be uneven."""
    dtype: str | None = None
    root: int | None = None
    reduce_op: str | None = None
    peer: int | None = None
    """None in a receive from any source."""
    tag: int = 0
    timeout: float | None = None
    blocking: bool = True
    stream: int | None = None
    """The CUDA stream that was current."""
    waited_unseen: bool = False
    """torch's C++ issued it and waits for it, as in DDP, so an error of it passes unseen."""
    group_destroyed: bool = False
    handling: str | None = None
    """The exception in flight, if the call is in an `except` or `finally` block."""

    @property
    def on_stream(self) -> bool:
        """Whether the call returns at once, and it is the CUDA stream that waits."""
        return self.group is not None and self.group.backend == "nccl"

    @property
    def point_to_point(self) -> bool:
        return self.family in (SEND, RECV)
