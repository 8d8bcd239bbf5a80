"""The words for the causes, and the doubts, that lie in the ranks' calls."""

from __future__ import annotations

from collections.abc import Sequence

from disttest._diagnosis import causes
from disttest._diagnosis.verdict import Verdict
from disttest._evidence import tables, wording
from disttest._report.descriptions.description import SAME_ORDER, Description, describe
from disttest._trace.calls import Call, Family, Splits
from disttest._trace.matching import Aspect

_ASPECT_NAMES = {
    Aspect.FAMILY: "operation",
    Aspect.LISTED: "ranks",
    Aspect.COUNTS: "element count",
    Aspect.DTYPE: "dtype",
    Aspect.ROOT: "root",
    Aspect.REDUCE_OP: "reduce op",
    Aspect.MODEL: "checksum of the parameters' shapes",
}
_SAME_PATH = (
    "Find the condition that sent the ranks different ways, such as a test of the rank, and move "
    "the call out of it. Saving, logging and metrics often need every rank"
)
_SAME_GROUPS = (
    "Call new_group on every rank, member or not, with the same lists in the same order: torch "
    "tells groups apart only by counting the calls",
    "To make a group on its members alone, pass use_local_synchronization=True",
)
_WARNING = "CollectiveWarning"


@describe.register
def _mismatch(cause: causes.Mismatch, verdict: Verdict) -> Description:
    aspect, mine = cause.matched.disagreement, cause.odd.call
    assert aspect is not None
    kind = "Deadlock" if cause.hangs and aspect is Aspect.FAMILY else type(cause.error).__name__
    if aspect is Aspect.SPLITS:
        advice = "Make each output split equal what that rank sends; exchange the sizes first"
        return Description(kind, _wrong_splits(cause), advice=(advice,), rows=cause.rows)
    there = next(row.site for row in cause.rows if cause.usual[0].rank in row.ranks)
    summary = (
        f"mismatched {'collectives' if aspect is Aspect.FAMILY else mine.operation}: "
        f"{_ASPECT_NAMES[aspect]} {_value(mine, aspect)} here, but "
        f"{_value(cause.usual[0].call, aspect)} on "
        f"{wording.ranks(part.rank for part in cause.usual)}{wording.at(there)}"
    )
    if cause.took_different_paths:
        summary += "; the ranks took different paths"
    if mine.handling:
        summary += f"; it was handling {mine.handling}"
    return Description(kind, summary, advice=_remedies(cause, aspect), rows=cause.rows)


def _remedies(cause: causes.Mismatch, aspect: Aspect) -> Sequence[str]:
    if aspect is Aspect.LISTED:
        return _SAME_GROUPS
    if aspect is Aspect.MODEL:
        return ("Give DistributedDataParallel the same model on every rank",)
    if cause.took_different_paths:
        return (_SAME_PATH, SAME_ORDER)
    if aspect is Aspect.COUNTS:
        return ()
    return (SAME_ORDER, f"Give the call the same {_ASPECT_NAMES[aspect]} on every rank")


def _value(call: Call, aspect: Aspect) -> str:
    if aspect is Aspect.COUNTS:
        return "+".join(map(str, call.counts or ()))
    if aspect is Aspect.LISTED:
        return wording.listing(call.listed or ())
    return str(call.operation if aspect is Aspect.FAMILY else aspect.of(call))


def _wrong_splits(cause: causes.Mismatch) -> str:
    pair = {cause.odd, cause.usual[0]}
    sender, receiver = next(each for each in cause.matched.wrong_splits() if set(each) == pair)
    group, sent, expected = sender.call.group, sender.call.sends, receiver.call.receives
    assert group and sent and expected

    def amount(splits: Splits, rank: int) -> str:
        member = group.members.index(rank)
        rows = f"{splits.sizes[member]} x {splits.row} = " if splits.row != 1 else ""
        return f"{rows}{splits.elements(member)}"

    return (
        f"mismatched {sender.call.operation}: rank {sender.rank} sends "
        f"{amount(sent, receiver.rank)} elements to rank {receiver.rank}, which expects "
        f"{amount(expected, sender.rank)}; the input splits of rank {sender.rank} are "
        f"{wording.listing(sent.sizes)}, and the output splits of rank {receiver.rank} "
        f"{wording.listing(expected.sizes)}"
    )


@describe.register
def _out_of_step(cause: causes.OutOfStep, verdict: Verdict) -> Description:
    met = next(row for row in cause.rows if cause.others[0] in row.ranks)
    return Description(
        describe(cause.outcome, verdict).kind,
        f"the ranks took different paths: only {wording.ranks(cause.callers)} made this "
        f"{wording.operation(cause.call)}, which met the next call of "
        f"{wording.ranks(cause.others)}{wording.at(met.site)}",
        advice=(_SAME_PATH, SAME_ORDER),
        rows=cause.rows,
    )


@describe.register
def _unmatched(cause: causes.Unmatched, verdict: Verdict) -> Description:
    return Description(
        "UnfinishedWork",
        f"the test ended, and {wording.ranks(cause.matched.absent)} never matched its "
        f"{wording.operation(cause.matched.call)}",
        advice=("Wait for each asynchronous call before the test ends", SAME_ORDER),
        rows=cause.rows,
    )


@describe.register
def _destroyed_group(cause: causes.DestroyedGroup, verdict: Verdict) -> Description:
    summary = f"{cause.call.operation} on a group that has been destroyed"
    return Description("ProcessGroupNotFound", summary)


@describe.register
def _dropped_handle(cause: causes.DroppedHandle, verdict: Verdict) -> Description:
    name = "isend" if cause.call.family == Family.SEND else "irecv"
    return Description(
        "Deadlock",
        f"dropped the handle of this {name} without waiting for it, which cancels it; that left "
        f"{wording.ranks(cause.waiting.ranks)} {tables.phrase(cause.waiting)}",
        advice=(f"Keep every handle that {name} returns, in a list if need be, and wait for each",),
    )


@describe.register
def _different_shapes(cause: causes.DifferentShapes, verdict: Verdict | None) -> Description:
    calls = [(row, row.call) for row in cause.rows if row.call]
    shapes = "; ".join(
        f"{wording.ranks(row.ranks)} {wording.tensors(call)}{wording.at(row.site)}"
        for row, call in calls
    )
    summary = f"{calls[0][1].operation} has one element count in several shapes: {shapes}"
    return Description(_WARNING, summary, advice=("Give the tensor one shape on every rank",))


@describe.register
def _never_waited(cause: causes.NeverWaited, verdict: Verdict | None) -> Description:
    summary = f"the test never waited for this {cause.call.operation}"
    return Description(_WARNING, summary, advice=("Keep the call's handle, and wait for it",))


@describe.register
def _skipped_new_group(cause: causes.SkippedNewGroup, verdict: Verdict | None) -> Description:
    summary = (
        f"{wording.ranks(cause.ranks)} did not call this {wording.operation(cause.call)}, so the "
        "next new_group would go wrong"
    )
    return Description(_WARNING, summary, advice=_SAME_GROUPS)
