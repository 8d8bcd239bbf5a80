"""Decides, from two rounds of probes, whether a gang is stuck. When in doubt, it is not."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from disttest._evidence.evidence import Evidence
from disttest._evidence.records import RankRecord, RankState, Rules
from disttest._evidence.waits import Wait, Waits
from disttest._protocol.events import SHORT_TIMEOUT, Activity, ProbeReply, ThreadView
from disttest._trace.calls import Family

# All ranks must be seen to stand still together for this long.
LEAST_STANDSTILL = 0.2
# The shares of a core below which a process moves no data, and below which it only polls.
_IDLE_LOAD = 0.02
_POLLING_LOAD = 0.1

_Pair = tuple[RankRecord, ProbeReply, ProbeReply]


def is_deadlock(evidence: Evidence) -> bool:
    """Whether no thread of any rank can ever go on."""
    records, rules, waits = evidence.records, evidence.rules, evidence.waits
    pairs = _unchanged_replies(records)
    if not pairs or not waits.by_rank():
        return False
    # One that has only gone on to another job may have kept its connections.
    gone = {r.rank for r in records if r.gone and not (r.finished and r.finished.left_group)}
    finished = {r.rank for r in records if r.finished}
    may_be_working = False
    for record, _, reply in pairs:
        for thread, wait in _threads_in_play(record, reply, waits):
            if wait is None or not wait.hopeless:
                return False
            if reply.limit_of(wait.call, thread) < _longest_expected(rules):
                return False
            # Unlike a wait on a stream, one on the host ends when a neighbour in the call dies.
            # One in the store goes on after a neighbour has finished.
            is_in_store = wait.call.family in (Family.NEW_GROUP, Family.STORE)
            ending = gone - finished if is_in_store else gone
            if not wait.call.rules.on_stream and ending.intersection(wait.absent):
                if not wait.given_up:
                    return False
                may_be_working = True
            may_be_working |= wait.may_be_working
    return not may_be_working or all(_load(before, now) < _IDLE_LOAD for _, before, now in pairs)


def is_idle(records: Sequence[RankRecord]) -> bool:
    """Whether no rank has moved or computed. A rank that a signal has stopped does neither."""
    for record in records:
        has_left = record.death or not record.takes_part or (record.gone and record.finished)
        if has_left or record.stopped_by_signal or record.frozen_on_purpose:
            continue
        before, now = record.earlier_reply, record.reply
        if before is None or now is None or before.journal_length != now.journal_length:
            return False
        if _load(before, now) >= _POLLING_LOAD:
            return False
    return True


def _unchanged_replies(records: Sequence[RankRecord]) -> list[_Pair] | None:
    """The last two replies of each live rank, if they show the same."""
    pairs = []
    for record in records:
        if record.state in (RankState.GONE, RankState.FROZEN):
            continue
        before, now = record.earlier_reply, record.reply
        if before is None or now is None or now != before:
            return None
        pairs.append((record, before, now))
    latest_first = max((before.time for _, before, _ in pairs), default=-math.inf)
    return pairs if all(now.time - latest_first >= LEAST_STANDSTILL for *_, now in pairs) else None


def _threads_in_play(
    record: RankRecord, reply: ProbeReply, waits: Waits
) -> Iterator[tuple[ThreadView, Wait | None]]:
    """Each thread that might issue a call, with what it waits for."""
    if record.is_at_work:
        if wait := waits.on_streams.get(record.rank):
            yield reply.main, wait
        elif not reply.main.has_returned and reply.main.activity is not Activity.WAITS_FOR_THREAD:
            yield reply.main, waits.of_thread(record.rank, reply.main)
    for thread in reply.others:
        if thread.activity is not Activity.WAITS_FOR_THREAD:
            yield thread, waits.of_thread(record.rank, thread)


def _longest_expected(rules: Rules) -> float:
    return SHORT_TIMEOUT if rules.check_collectives else rules.timeout


def _load(before: ProbeReply, now: ProbeReply) -> float:
    if before.wants_cpu and now.wants_cpu:
        return 1.0
    return (now.cpu_seconds - before.cpu_seconds) / (now.time - before.time)
