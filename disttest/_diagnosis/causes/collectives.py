"""Causes in the collectives that the ranks issued."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from disttest import errors
from disttest._diagnosis import states, wording
from disttest._diagnosis.causes.cause import Cause
from disttest._diagnosis.matching import IssuedCall, MatchedCalls
from disttest._protocol.calls import Call

_ASPECT_NAMES = {
    "family": "operation",
    "counts": "element count",
    "dtype": "dtype",
    "root": "root",
    "reduce_op": "reduce op",
}
SAME_ORDER = "Make every member of a group call the same collectives, in the same order"


def mismatch(meeting: MatchedCalls, hangs: bool) -> Cause:
    aspect = meeting.disagreement
    assert aspect is not None
    sides = collections.defaultdict(list)
    for part in meeting.parts:
        if (value := getattr(part.call, aspect)) is not None:
            sides[value].append(part)

    def trust(side: list[IssuedCall]) -> tuple[bool, int, bool, int]:
        is_root = any(part.rank == part.call.root for part in side) and aspect != "root"
        return all(part.call.handling is None for part in side), len(side), is_root, -side[0].rank

    *odd_sides, usual = sorted(sides.values(), key=trust)
    odd = odd_sides[0]
    mine, theirs = odd[0].call, usual[0].call
    name = _ASPECT_NAMES[aspect]
    ours, others = _value(mine, aspect), _value(theirs, aspect)
    error: errors.DistributedError = errors.InvalidArgument(name, f"is {ours}", others)
    advice: Sequence[str] = (SAME_ORDER, f"Give the call the same {name} on every rank")
    if aspect == "counts":
        error, advice = errors.TensorShapeMismatch(list(theirs.shapes[0]), list(mine.shapes[0])), ()
    what = "collectives" if aspect == "family" else mine.operation
    summary = (
        f"mismatched {what}: {name} {ours} here, but {others} on "
        f"{wording.ranks(part.rank for part in usual)}{wording.at(theirs.site)}"
    )
    if mine.handling:
        summary += f"; it was handling {mine.handling}"
    rows = states.of_calls({part.rank: part.call for part in meeting.parts}, meeting.absent)
    return Cause(
        tuple(part.rank for side in odd_sides for part in side),
        "Deadlock" if hangs and aspect == "family" else type(error).__name__,
        summary,
        mine.site,
        error=error,
        advice=advice[:1] if aspect == "family" else advice,
        rows=rows,
    )


def _value(call: Call, aspect: str) -> str:
    if aspect == "counts":
        return "+".join(map(str, call.counts or ()))
    return str(call.operation if aspect == "family" else getattr(call, aspect))


def unmatched(meeting: MatchedCalls) -> Cause:
    call = meeting.parts[0].call
    present = tuple(part.rank for part in meeting.parts)
    return Cause(
        present,
        "UnfinishedWork",
        f"the test ended, and {wording.ranks(meeting.absent)} never matched its "
        f"{wording.operation(call)}",
        call.site,
        rows=states.of_calls({part.rank: part.call for part in meeting.parts}, meeting.absent),
        advice=("Wait for each asynchronous call before the test ends", SAME_ORDER),
    )


def destroyed_group(issues: Sequence[IssuedCall]) -> Cause:
    call = issues[0].call
    return Cause(
        tuple({issue.rank: None for issue in issues if issue.call.site == call.site}),
        "ProcessGroupNotFound",
        f"{call.operation} on a group that has been destroyed",
        call.site,
        error=errors.ProcessGroupNotFound(None, None),
    )
