"""Calls on which the ranks disagree: in the operation, the size, the dtype and so on."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from disttest import errors
from disttest._checks._check import Check, Effect
from disttest._evidence import advice, branches, wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._evidence.records import Deadlocked, RankRecord
from disttest._protocol import events
from disttest._protocol.events import Observation
from disttest._trace.calls import Call, Splits
from disttest._trace.matching import Aspect, IssuedCall, MatchedCalls

_Side = list[IssuedCall]
_ASPECT_NAMES = {
    Aspect.FAMILY: "operation",
    Aspect.LISTED: "ranks",
    Aspect.COUNTS: "element count",
    Aspect.DTYPE: "dtype",
    Aspect.ROOT: "root",
    Aspect.REDUCE_OP: "reduce op",
    Aspect.MODEL: "checksum of the parameters' shapes",
}


def _run(evidence: Evidence) -> Iterator[Finding]:
    """The first mismatch of each kind, since the user may have allowed one."""
    firsts: dict[str, Finding] = {}
    for matched, aspect in _mismatches(evidence):
        if aspect.kind not in firsts:
            firsts[aspect.kind] = _finding(matched, aspect, evidence)
    yield from firsts.values()


def _is_certain(evidence: Evidence) -> bool:
    """Whether ranks disagree on a call, and the test has no way left to show that it meant to."""
    minded = (each for each, aspect in _mismatches(evidence) if evidence.rules.minds(aspect))
    if (matched := next(minded, None)) is None:
        return False
    for part in matched.parts:
        record = evidence.records[part.rank]
        before, reply = record.earlier_reply, record.reply
        if before is None or reply is None or before.journal_length <= part.position:
            return False
        waiting = (each for each in (reply.main, *reply.others) if each.position == part.position)
        if reply.limit_of(part.call, next(waiting, events.ThreadView())) < events.SHORT_TIMEOUT:
            return False
    return True


def _mismatches(evidence: Evidence) -> Iterator[tuple[MatchedCalls, Aspect]]:
    """Not those whose error the test caught, nor those that came of an earlier failure or skip."""
    for matched in evidence.matching.mismatches:
        is_late = any(_follows_failure(each, evidence.records[each.rank]) for each in matched.parts)
        if matched.disagreement and not (
            is_late or evidence.caught_errors.excuse_mismatch(matched)
        ):
            yield matched, matched.disagreement


def _follows_failure(part: IssuedCall, record: RankRecord) -> bool:
    ends = [each.position for each in (*record.raised, record.skipped) if each]
    return bool(ends) and (part.position >= min(ends) or part.call.handling is not None)


def _finding(matched: MatchedCalls, aspect: Aspect, evidence: Evidence) -> Finding:
    *odd_sides, usual = _by_splits(matched) if aspect is Aspect.SPLITS else _sides(matched, aspect)
    odd, table = odd_sides[0][0], evidence.rows_of(matched)
    here, there = (
        next(row.site for row in table if part.rank in row.ranks) for part in (odd, usual[0])
    )
    error: errors.DistributedError = errors.InvalidArgument(aspect.value, "differs", "one value")
    if aspect in (Aspect.COUNTS, Aspect.SPLITS):
        error = errors.TensorShapeMismatch(list(usual[0].call.shapes[0]), list(odd.call.shapes[0]))
    took_different_paths = aspect is Aspect.FAMILY or _are_different_calls(odd, usual[0])
    if aspect is Aspect.SPLITS:
        summary = _wrong_splits(matched, {odd, usual[0]})
    else:
        summary = (
            f"mismatched {'collectives' if aspect is Aspect.FAMILY else odd.call.operation}: "
            f"{_ASPECT_NAMES[aspect]} {_value(odd.call, aspect)} here, but "
            f"{_value(usual[0].call, aspect)} on "
            f"{wording.ranks(part.rank for part in usual)}{wording.at(there)}"
        )
        summary += "; the ranks took different paths" if took_different_paths else ""
        summary += f"; it was handling {odd.call.handling}" if odd.call.handling else ""
    remedies = _remedies(aspect, took_different_paths)
    if odd.call.in_backward != usual[0].call.in_backward:
        summary += f"; only {'this' if odd.call.in_backward else 'that'} is in a backward pass"
        remedies = (*remedies, advice.SAME_BACKWARD_PASSES[0])
    hangs = aspect is Aspect.FAMILY and isinstance(evidence.halt, Deadlocked)
    return Finding(
        "Deadlock" if hangs else aspect.kind,
        tuple(part.rank for side in odd_sides for part in side),
        here,
        summary,
        advice=remedies,
        rows=table,
        error=error,
        matched=matched,
    )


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
        conditions = branches.conditions_around(side[0].call.chain) if needs_tiebreak else 0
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


def _remedies(aspect: Aspect, took_different_paths: bool) -> Sequence[str]:
    if aspect is Aspect.SPLITS:
        return ("Make each output split equal what that rank sends; exchange the sizes first",)
    if aspect is Aspect.LISTED:
        return advice.SAME_GROUPS
    if aspect is Aspect.MODEL:
        return ("Give DistributedDataParallel the same model on every rank",)
    if took_different_paths:
        return (advice.SAME_PATH, advice.SAME_ORDER)
    if aspect is Aspect.COUNTS:
        return ()
    return (advice.SAME_ORDER, f"Give the call the same {_ASPECT_NAMES[aspect]} on every rank")


def _value(call: Call, aspect: Aspect) -> str:
    if aspect is Aspect.COUNTS:
        return "+".join(map(str, call.counts or ()))
    if aspect is Aspect.LISTED:
        return wording.listing(call.listed or ())
    return str(call.operation if aspect is Aspect.FAMILY else aspect.of(call))


def _wrong_splits(matched: MatchedCalls, pair: set[IssuedCall]) -> str:
    sender, receiver = next(each for each in matched.wrong_splits() if set(each) == pair)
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


CHECK = Check(
    "mismatches",
    _run,
    kinds=("InvalidArgument", "TensorShapeMismatch"),
    effect=Effect.DERAILS,
    needs=(Observation.CALLS, Observation.WAITS, Observation.GROUPS),
    keeps=lambda matched: matched.disagreement and (matched.disagreement, matched.origins),
    stops_test=_is_certain,
)
