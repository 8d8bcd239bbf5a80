"""Calls that still lack a partner when the test ends."""

from __future__ import annotations

from collections.abc import Iterator

from disttest._checks._check import Check, Effect
from disttest._evidence import advice, wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding, not_checked
from disttest._evidence.records import RankRecord
from disttest._protocol.events import Observation
from disttest._trace.calls import Family
from disttest._trace.matching import MatchedCalls


def _run(evidence: Evidence) -> Iterator[Finding]:
    firsts: dict[bool, MatchedCalls] = {}  # One of each kind, since the user may have allowed one.
    for matched in evidence.matching.incomplete:
        if not _is_excused(matched, evidence):
            firsts.setdefault(_has_returned(matched), matched)
    for has_returned, matched in sorted(firsts.items()):
        present, absent = tuple(part.rank for part in matched.parts), wording.ranks(matched.absent)
        operation = wording.operation(matched.call)
        if has_returned:
            reason = f"this {operation} returned, so {absent} took part in a way that is not seen"
            remedy = "Call it through torch.distributed on every rank, and not from C++"
            yield not_checked(CHECK.subject, present, matched.call.site, reason, remedy)
            continue
        yield Finding(
            "UnfinishedWork",
            present,
            matched.call.site,
            f"the test ended, and {absent} never matched its {operation}",
            advice=("Wait for each asynchronous call before the test ends", advice.SAME_ORDER),
            rows=evidence.rows_of(matched),
            matched=matched,
        )


def _is_excused(matched: MatchedCalls, evidence: Evidence) -> bool:
    records, rules = evidence.records, evidence.rules
    involved = (records[rank] for rank in (*matched.absent, *(p.rank for p in matched.parts)))
    if any(each.struck_on_purpose or (each.death and not rules.ends_by_exit) for each in involved):
        return True
    # A rank that has exited makes no more calls. Its exit may cut off a thread's loop, though.
    is_final = rules.ends_by_exit or rules.exits_after_result
    is_open = not is_final or all(part.call.in_background for part in matched.parts)
    return evidence.caught_errors.excuse_absence(matched) or any(
        (is_open and _may_yet_call(records[rank])) or _may_have_called(records[rank])
        for rank in matched.absent
    )


def _has_returned(matched: MatchedCalls) -> bool:
    """Whether it has ended, although it can only when all its ranks have made it."""
    call = matched.call
    needs_all = call.family == Family.BARRIER or (call.root is None and all(call.counts or (0,)))
    return call.blocking and needs_all and not call.rules.on_stream and not call.in_background


def _may_yet_call(record: RankRecord) -> bool:
    if record.result is None:
        return True
    return record.result.other_threads and (record.reply is None or bool(record.reply.others))


def _may_have_called(record: RankRecord) -> bool:
    """Whether some of its calls went unseen, which makes the test NotChecked."""
    spots = record.result.blind_spots if record.result else ()
    return any(spot.observation is Observation.CALLS for spot in spots)


CHECK = Check(
    "unfinished work",
    _run,
    kinds=("UnfinishedWork",),
    effect=Effect.LEFT_OVER,
    needs=(Observation.CALLS, Observation.WAITS),
)
