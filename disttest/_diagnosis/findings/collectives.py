"""Finds the causes, and the doubts, that lie in the calls which the ranks issued."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence

from disttest import errors
from disttest._diagnosis import causes
from disttest._evidence import rows
from disttest._evidence.branches import conditions_around
from disttest._evidence.records import RankRecord
from disttest._protocol.events import Origin
from disttest._trace.calls import Call, Family
from disttest._trace.matching import Aspect, IssuedCall, MatchedCalls, Matching

_Side = list[IssuedCall]


def counts_against_test(
    matched: MatchedCalls, records: Sequence[RankRecord], matching: Matching, ran_to_its_end: bool
) -> bool:
    """A mismatch does, unless the test expected it or it came of an earlier failure or skip."""
    for record in records:
        if record.saw_error and all(raised.origin is Origin.OWN for raised in record.raised):
            return False
    is_native = any(part.call.waited_unseen for part in matched.parts)
    if ran_to_its_end and is_native and _native_call_failed(matching):
        return False
    for part in matched.parts:
        record = records[part.rank]
        ends = [each.position for each in (*record.raised, record.skipped) if each]
        if part.position >= min(ends, default=math.inf) or (ends and part.call.handling):
            return False
    return True


def mismatch(matched: MatchedCalls, records: Sequence[RankRecord], hangs: bool) -> causes.Mismatch:
    aspect = matched.disagreement
    assert aspect is not None
    *odd_sides, usual = _by_splits(matched) if aspect is Aspect.SPLITS else _sides(matched, aspect)
    odd = odd_sides[0][0]
    error: errors.DistributedError = errors.InvalidArgument(aspect.value, "differs", "one value")
    if aspect in (Aspect.COUNTS, Aspect.SPLITS):
        error = errors.TensorShapeMismatch(list(usual[0].call.shapes[0]), list(odd.call.shapes[0]))
    table = rows.of_calls(matched, records)
    return causes.Mismatch(
        tuple(part.rank for side in odd_sides for part in side),
        next(row.site for row in table if odd.rank in row.ranks),
        matched,
        odd,
        usual,
        table,
        hangs,
        aspect is Aspect.FAMILY or _are_different_calls(odd, usual[0]),
        error=error,
    )


def left_over(records: Sequence[RankRecord], matching: Matching) -> Iterator[causes.Cause]:
    """What is wrong with the calls of a step that every rank has finished."""
    stale = [each for calls in matching.calls for each in calls if each.call.group_destroyed]
    if stale:
        call = stale[0].call
        ranks = tuple({each.rank: None for each in stale if each.call.site == call.site})
        yield causes.DestroyedGroup(
            ranks, call.site, call, error=errors.ProcessGroupNotFound(None, None)
        )
    if not matching.incomplete or _native_call_failed(matching):
        return
    lonely = matching.incomplete[0]
    if _has_returned(lonely) or any(_may_yet_call(records[rank]) for rank in lonely.absent):
        return
    # A rank whose group could not be told may have made the matching call.
    if all(each.call.group for rank in lonely.absent for each in matching.calls[rank]):
        present = tuple(part.rank for part in lonely.parts)
        yield causes.Unmatched(present, lonely.call.site, lonely, rows.of_calls(lonely, records))


def doubts(records: Sequence[RankRecord], matching: Matching) -> Iterator[causes.Doubt]:
    seen: set[tuple[Call, ...]] = set()
    for matched in matching.matches:
        if matched.absent and matched.call.listed is not None:
            yield causes.SkippedNewGroup(matched.absent, matched.call.site, matched.call)
        elif matched.differs_in_shape and not matched.disagreement:
            calls = tuple(part.call for part in matched.parts)
            if calls not in seen:
                seen.add(calls)
                table = rows.of_calls(matched, records)
                yield causes.DifferentShapes(table[0].ranks, matched.call.site, table)
    unwaited: dict[object, tuple[Call, dict[int, None]]] = {}
    for record in records:
        for call in record.finished.never_waited if record.finished else ():
            unwaited.setdefault((call.operation, call.site), (call, {}))[1][record.rank] = None
    for call, ranks in unwaited.values():
        yield causes.NeverWaited(tuple(ranks), call.site, call)


def _sides(matched: MatchedCalls, aspect: Aspect) -> list[_Side]:
    """The parts that agree with each other, the side that is most likely right last."""
    sides = collections.defaultdict(list)
    for part in matched.parts:
        if (value := aspect.of(part.call)) is not None:
            sides[value].append(part)
    sizes = collections.Counter(map(len, sides.values()))

    def trust(side: _Side) -> tuple[bool, int, bool, int, int]:
        is_calm = all(part.call.handling is None for part in side)
        has_root = any(part.rank == part.call.root for part in side)
        is_root = has_root and aspect not in (Aspect.ROOT, Aspect.FAMILY)
        needs_tiebreak = sizes[len(side)] > 1 and not matched.call.point_to_point
        conditions = conditions_around(side[0].call.chain) if needs_tiebreak else 0
        return is_calm, len(side), is_root, -conditions, -side[0].rank

    return sorted(sides.values(), key=trust)


def _by_splits(matched: MatchedCalls) -> list[_Side]:
    """The rank that is in the most wrong pairs, or else the receiver; and one of its partners."""
    pairs = list(matched.wrong_splits())
    counts = collections.Counter(part for sender, receiver in pairs for part in (receiver, sender))
    odd = counts.most_common(1)[0][0]
    sender, receiver = next(pair for pair in pairs if odd in pair)
    return [[odd], [sender if odd is receiver else receiver]]


def _are_different_calls(one: IssuedCall, other: IssuedCall) -> bool:
    """The two ends of a transfer, or a root and the rest, have lines of their own by design."""
    has_root = any(part.rank == part.call.root for part in (one, other))
    if one.call.point_to_point or (has_root and one.call.operation == other.call.operation):
        functions = [[frame.function for frame in part.call.chain] for part in (one, other)]
        return not one.call.point_to_point and functions[0] != functions[1]
    return one.call.chain != other.call.chain


def _native_call_failed(matching: Matching) -> bool:
    """torch waits for what its C++ issues. So if that is unmatched, the test caught an error."""
    return any(matched.call.waited_unseen for matched in matching.incomplete)


def _has_returned(matched: MatchedCalls) -> bool:
    """Such a call ends only when all have made it, so the others did by a way that is not seen."""
    call = matched.call
    needs_all = call.family == Family.BARRIER or (call.root is None and all(call.counts or (0,)))
    return call.blocking and needs_all and not call.on_stream and not call.in_background


def _may_yet_call(record: RankRecord) -> bool:
    if record.result is None:
        return True
    return record.result.other_threads and (record.reply is None or bool(record.reply.others))
