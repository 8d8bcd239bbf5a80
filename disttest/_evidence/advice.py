"""The remedies that several kinds of finding share."""

from __future__ import annotations

from collections.abc import Iterable

from disttest._trace.calls import Call

SAME_ORDER = "Make every member of a group call the same collectives, in the same order"
SAME_PATH = (
    "Find the condition that sent the ranks different ways, such as a test of the rank, and move "
    "the call out of it. Saving, logging and metrics often need every rank"
)
SAME_GROUPS = (
    "Call new_group on every rank, member or not, with the same lists in the same order: torch "
    "tells groups apart only by counting the calls",
    "On gloo, to make a group on its members alone, pass use_local_synchronization=True",
)
SAME_BACKWARD_PASSES = (
    "Run as many backward passes on every rank. To skip a bad batch, all_reduce the condition and "
    "skip on all ranks, or run the backward pass with a loss of zero",
    "If the ranks have different numbers of batches, use DDP's `join`, or even them out",
)
# ncclSend in nccl.h.
_UNBATCHED = (
    "NCCL's rule: an unbatched send or receive, asynchronous or not, holds up the later ones until "
    "its partner runs",
    "Put the sends and receives of one exchange into one batch_isend_irecv, on both ranks; or "
    "have one rank send first and the other receive first",
)
# NCCL's user guide, "Point-to-point communication".
_BATCHES = (
    "NCCL's rule: a batch holds up its group's later calls until all its sends and receives have "
    "met their partners",
    "Split the sends and receives into batch_isend_irecv calls alike on both ranks, in one order",
)
# "Safe concurrent usage" in the docstring of new_group; NCCL's user guide, "Using multiple NCCL
# communicators concurrently".
_GROUP_ORDER = (
    "NCCL's rule: all ranks must use their groups in one order, even for asynchronous calls",
    "Issue the calls on these groups in the same order on every rank",
)


def nccl_rule(waiting: Iterable[Call]) -> tuple[str, ...]:
    """The rule of NCCL's by which those calls wait for each other, and its remedy, if any."""
    calls = [call for call in waiting if call.rules.is_ordered]
    if len({call.group for call in calls}) > 1:
        return _GROUP_ORDER
    if any(call.point_to_point and not call.batched for call in calls):
        return _UNBATCHED
    return _BATCHES if any(call.point_to_point for call in calls) else ()
