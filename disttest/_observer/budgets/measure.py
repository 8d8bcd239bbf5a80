"""`disttest.measure`: what a block of code communicates, and its peak of tensor memory."""

from __future__ import annotations

import collections
import contextlib
import difflib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from disttest._observer import operators
from disttest._observer.budgets.allocations import Allocations
from disttest._observer.interceptors import Invocation, listeners
from disttest._torch import dispatcher
from disttest._trace.calls import OLDER_NAMES, Family
from disttest.errors import ConfigurationError

__tracebackhide__ = True

_NO_INPUT = (Family.BARRIER, Family.MONITORED_BARRIER, Family.RECV)
_NOT_WATCHED = (
    "measure() sees calls only in a test that runs on disttest's ranks, and not with --no-diagnosis"
)


class _Kind(NamedTuple):
    """Calls that are counted together."""

    operation: str
    group: weakref.ref[dist.ProcessGroup]
    group_label: str
    """The same on all ranks, and whatever groups earlier tests have made."""


class Usage:
    """One rank's use of calls and of memory inside a `measure()` block."""

    def __init__(self, allocations: Allocations) -> None:
        self._allocations = allocations
        self._sees_calls = listeners.are_told
        self._counts = collections.Counter[_Kind]()
        self._bytes = collections.Counter[_Kind]()
        self._lock = threading.Lock()

    def count(
        self, operation: str | None = None, group: dist.ProcessGroup | DeviceMesh | None = None
    ) -> int:
        """The number of calls: all, or only those of that operation, or on that group."""
        return sum(self._counts[kind] for kind in self._kinds(operation, group))

    def bytes(
        self, operation: str | None = None, group: dist.ProcessGroup | DeviceMesh | None = None
    ) -> int:
        """The size of the tensors that this rank gave to those calls as input."""
        return sum(self._bytes[kind] for kind in self._kinds(operation, group))

    @property
    def peak_memory(self) -> int:
        """The most bytes that tensors made in the block held at one time."""
        return self._allocations.peak

    def __str__(self) -> str:
        totals: dict[tuple[str, str], tuple[int, int]] = {}
        for kind in self._kinds(None, None):
            count, size = totals.get(row := (kind.operation, kind.group_label), (0, 0))
            totals[row] = count + self._counts[kind], size + self._bytes[kind]
        rows = [("operation", "group", "calls", "bytes")]
        rows += [(*row, str(count), str(size)) for row, (count, size) in sorted(totals.items())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "{{:<{}}}  {{:<{}}}  {{:>{}}}  {{:>{}}}".format(*widths)
        return "\n".join(layout.format(*row) for row in rows)

    def _kinds(self, operation: str | None, group: object) -> list[_Kind]:
        if not self._sees_calls:
            raise ConfigurationError(_NOT_WATCHED)
        operation = operation and OLDER_NAMES.get(operation, operation)
        # A count of nothing would meet any budget.
        if operation is not None and operation not in operators.NAMES:
            close = difflib.get_close_matches(str(operation), operators.NAMES, 1)
            names = f"Did you mean {close[0]!r}?" if close else f"Use one of {operators.NAMES}"
            raise ValueError(f"no operation is called {operation!r}. {names}")
        if isinstance(group, DeviceMesh) and group.ndim == 1:
            group = group.get_group()
        if not isinstance(group, dist.ProcessGroup | None):
            raise TypeError(
                f"group must be a ProcessGroup that this rank is in, or one dimension of a "
                f"DeviceMesh, not {group!r}"
            )
        return [
            kind
            for kind in list(self._counts)
            if operation in (None, kind.operation) and (group is None or group is kind.group())
        ]

    def _note(self, invocation: Invocation) -> None:
        call, group = invocation.known.call, invocation.group
        name = {"default_pg": "default", "undefined": "subgroup"}.get(group.group_desc)
        label = f"{name or group.group_desc} of {group.size()}"
        given = () if call.family in _NO_INPUT else dispatcher.flat_tensors(_input(invocation))
        size = sum(map(_size, given))
        operation = OLDER_NAMES.get(call.operation, call.operation)  # The same on every torch.
        with self._lock:
            self._counts[kind := _Kind(operation, weakref.ref(group), label)] += 1
            self._bytes[kind] += size


@contextlib.contextmanager
def measure() -> Iterator[Usage]:
    """Counts this rank's calls, their bytes and its peak of tensor memory inside the block."""
    with Allocations() as allocations:
        usage = Usage(allocations)
        listeners.on_call.append(usage._note)
        try:
            yield usage
        finally:
            listeners.on_call.remove(usage._note)


def _input(invocation: Invocation) -> Any:
    """An operator takes its outputs first, or works in place."""
    second = list(invocation.operator.arguments)[1]
    return invocation.args[second.startswith("input")]


def _size(tensor: Any) -> int:
    if tensor.is_sparse:
        coalesced = tensor.coalesce()
        return _size(coalesced.indices()) + _size(coalesced.values())
    return int(tensor.nbytes)
