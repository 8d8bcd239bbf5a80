"""Takes over each call just before torch's fake group would get it."""

from __future__ import annotations

import dataclasses
import itertools
import sys
import weakref
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from disttest._backends import DRY_RUN
from disttest._dry_run.messages import Limitation
from disttest._dry_run.rank.handles import DryHandles
from disttest._dry_run.rank.local_journal import LocalJournal
from disttest._dry_run.rank.received import Received, dense_parts
from disttest._observer import accesses
from disttest._observer.call_table import CallTable
from disttest._observer.interceptors import Invocation, Proceed
from disttest._observer.memory import tensors_in
from disttest._platform import frames
from disttest._torch import fakes, groups, hooks, source_files
from disttest._torch.dispatcher import Operator, flat_tensors
from disttest._trace.calls import Call, Family, Group
from disttest._trace.journal import Entry
from disttest.errors import (
    InvalidArgument,
    ProcessGroupNotFound,
    RankOutOfBounds,
    TensorShapeMismatch,
)

__tracebackhide__ = True

_DEEPEST_CALLER = 24
_INTO_TENSOR = (
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
)
# The fake group would refuse some legal shapes in these.
_NOT_FOR_THE_FAKE = frozenset({*_INTO_TENSOR, "allgather_", "alltoall_", "alltoall_base_"})


class FakeBackend:
    """The last interceptor. It notes what each call would wait for, and what it would receive."""

    def __init__(
        self, journal: LocalJournal, call_table: CallTable, handles: DryHandles, received: Received
    ) -> None:
        self.records_joins = False
        self._journal = journal
        self._call_table = call_table
        self._handles = handles
        self._received = received
        self._timeouts = weakref.WeakKeyDictionary[dist.ProcessGroup, float]()
        """Of each group that is on this backend."""

    def install(self) -> None:
        fakes.register_fake(DRY_RUN.name)
        fakes.replace_backends(DRY_RUN.name, self._note_group)

    def intercept(self, proceed: Proceed, invocation: Invocation) -> Any:
        call, operator, group = invocation.known.call, invocation.operator, invocation.group
        if group not in self._timeouts:
            return proceed(invocation)
        if call.group_destroyed:
            raise ProcessGroupNotFound(None, None)
        if call.group is None:
            self._journal.give_up(Limitation.SAME_RANKS, call.operation)
        used = accesses.of_collective(call, invocation.args, dist.get_rank())
        outputs = [tensor for tensor, is_written in used if is_written]
        if call.family == Family.ALL_REDUCE:  # These may be sparse.
            outputs = list(dense_parts(invocation.args[0]))
        result = self._complete(proceed, invocation, operator)
        position = invocation.position or 0
        self._receive(call, invocation.args, outputs, position)
        waited_for = list(tensors_in(invocation.args[0])) if call.is_functional else ()
        self._handles.note_call(position, call, waited_for, self._timeouts[group])
        return result

    def _complete(self, proceed: Proceed, invocation: Invocation, operator: Operator) -> Any:
        """Returns what the operator, or the backend's method, should."""
        call, args = invocation.known.call, invocation.args
        _check(call, operator.name, args, invocation.group)
        if call.family == Family.MONITORED_BARRIER:
            return None
        if operator.name in _NOT_FOR_THE_FAKE:
            # That is the true result in a group of one, and what DDP expects of its peers.
            gets_own = invocation.group.size() == 1 or call.waited_unseen
            _fill(tensors_in(args[0]), list(tensors_in(args[1])) if gets_own else ())
        else:
            proceed(invocation)
        # The fake group's own handle has a future without a value.
        work = groups.finished_work(flat_tensors(args[0]))
        invocation.work_of = lambda _: work
        if invocation.is_direct:
            return work
        return (args[0], work.boxed()) if operator.returns_outputs else work.boxed()

    def _receive(
        self, call: Call, args: tuple[Any, ...], outputs: Sequence[torch.Tensor], position: int
    ) -> None:
        if call.group is None or len(call.group.members) == 1:
            if source := self._received.source_of(args[:2]):  # It gets back what it gave.
                self._received.mark(outputs, source)
            return
        callers = _torchs_callers()
        if _is_vote(call, callers):
            # A stage that votes against ends the dry run, so all others can suppose that none does.
            if call.family != Family.RECV and not args[0][0].item():
                self._journal.give_up(Limitation.PIPELINE_SHAPES, "PipelineStage")
            for vote in outputs:
                vote.fill_(1)
        elif _is_bookkeeping(call, callers):
            if call.family == Family.BROADCAST:
                checksum = zlib.crc32(str(args[0][0].tolist()).encode())
                if hooks.DDP_VERIFIER.name in callers:
                    call = dataclasses.replace(call, model_checksum=checksum)
                else:
                    call = dataclasses.replace(call, bucket_checksum=checksum)
                self._journal.replace(position, call)
        elif outputs:
            if call.family in (Family.RECV, Family.SCATTER):
                _fill(outputs)
            self._received.mark(outputs, call)
            path = source_files.C10D
            if by := [name for name, at in callers.items() if "object" in name and at == path]:
                self._journal.append(Entry.WAITED, position)
                self._journal.give_up(Limitation.OBJECT, by[-1], call)

    def _note_group(self, group: dist.ProcessGroup, made: groups.GroupArguments) -> None:
        """The members of a new group wait for each other, to connect."""
        self._timeouts[group] = made.timeout
        if not self.records_joins:
            return
        members = made.members or tuple(range(group.size()))
        if not self._call_table.is_launchers_world(None if made.members else group):
            self._journal.give_up(Limitation.SAME_RANKS, made.operation)
        queue = Group(group.group_name, members, DRY_RUN.name, is_default=not made.members)
        call = Call(made.operation, Family.NEW_GROUP, queue)
        number = self._call_table.enter(call, sys._getframe().f_back).number
        position = self._journal.append(Entry.ISSUED, number)
        self._handles.note_call(position, call, (), made.timeout)


def _torchs_callers() -> dict[str, str]:
    """The file of each function of torch.distributed that the call comes from, innermost first."""
    callers = itertools.islice(frames.outward(sys._getframe()), _DEEPEST_CALLER)
    codes = (frame.f_code for frame in callers)
    return {
        code.co_name: code.co_filename
        for code in codes
        if source_files.is_distributed(code.co_filename)
        or source_files.may_wait_natively(code.co_filename)
    }


def _is_vote(call: Call, callers: dict[str, str]) -> bool:
    """Whether a pipeline's stages are agreeing that all have their shapes."""
    is_reduced = call.reduce_op == "MIN" and hooks.PIPELINE_START.name in callers
    return is_reduced or any(row.name in callers for row in hooks.PIPELINE_VOTES)


def _is_bookkeeping(call: Call, callers: dict[str, str]) -> bool:
    """DDP compares shapes and orders its buckets by these. Each rank keeps its own numbers."""
    is_state = any(row.name in callers for row in hooks.DDP_STATE_SENDERS)
    is_ddps = call.waited_unseen and any(map(source_files.calls_ddp, callers.values()))
    return is_ddps and call.dtype in ("int32", "int64") and not is_state


def _fill(outputs: Iterable[torch.Tensor], inputs: Sequence[torch.Tensor] = ()) -> None:
    """With the inputs in turn, or else zeros: nothing should read memory that was never written."""
    with torch.inference_mode():
        for output, given in zip(outputs, itertools.cycle(inputs or [None]), strict=False):
            if given is not None and given.numel() == output.numel():
                output.copy_(given.reshape(output.shape))
            else:
                output.zero_()


def _check(call: Call, name: str, args: tuple[Any, ...], group: dist.ProcessGroup) -> None:
    """Refuses what every real backend would, and the fake group does not."""
    size = group.size()
    if call.root is not None and call.group and call.root not in call.group.members:
        raise RankOutOfBounds(call.root, size)
    if name in ("allgather_", "alltoall_"):
        for each in args[0][:1] if name == "allgather_" else args[:2]:
            if len(each) != size:
                raise InvalidArgument("tensor list", f"has {len(each)}", f"{size}, as the group")
    if name == "allgather_":
        own, given = args[0][0][group.rank()], args[1][0]
        if own.numel() != given.numel():
            raise TensorShapeMismatch(list(given.shape), list(own.shape))
    elif name in _INTO_TENSOR:
        parts, wholes = args[1::-1] if call.family == Family.ALL_GATHER else args[:2]
        for part, whole in zip(tensors_in(parts), tensors_in(wholes), strict=False):
            if whole.numel() != size * part.numel():
                raise TensorShapeMismatch([size, *part.shape], list(whole.shape))
    elif name == "alltoall_base_":
        for tensor, splits in ((args[0], args[3]), (args[1], args[4])):
            rows = len(tensor)
            if (len(splits), sum(splits)) != (size, rows) if splits else rows % size:
                found = f"{len(splits)} splits of {sum(splits)} rows" if splits else "no splits"
                expected = f"{rows} rows, divided among {size} ranks"
                raise InvalidArgument("split sizes", f"got {found}", expected)
