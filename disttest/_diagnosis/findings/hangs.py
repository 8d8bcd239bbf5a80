"""Finds who is to blame when ranks wait: in a deadlock, at a timeout or on a signal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from disttest import errors
from disttest._diagnosis import causes, deadlock
from disttest._evidence.records import Deadlocked, Halt, Interrupted, RankRecord, Rules
from disttest._evidence.rows import Row
from disttest._evidence.waits import Waits
from disttest._protocol.events import Origin, ThreadView
from disttest._trace.matching import Matching


def halted(
    halt: Halt, records: Sequence[RankRecord], waits: Waits, rows: Sequence[Row], rules: Rules
) -> causes.Cause:
    failed = {each.rank for each in records if each.has_failed or rules.died_badly(each)}
    explained = failed | waits.held_up_by(failed) if failed else set()
    suspects = [row for row in rows if not explained.issuperset(row.ranks)] or list(rows)
    waiting = waits.by_rank()
    busy = [row for row in suspects if row.is_busy]
    is_knot = not failed and any(wait.hopeless for wait in waiting.values())
    blamed = (busy or [row for row in suspects if is_knot or row.call] or suspects)[0]
    stuck = tuple(rank for row in busy or [blamed] for rank in row.ranks)
    facts = (blamed.ranks, blamed.site, blamed, stuck)
    if isinstance(halt, Interrupted):
        return causes.Interruption(*facts, halt.reason)
    for rank, wait in waiting.items():
        if (dropped := wait.dropped) and not busy:
            row = next(row for row in rows if rank in row.ranks)
            return causes.DroppedHandle((dropped.rank,), dropped.call.site, dropped.call, row)
    if isinstance(halt, Deadlocked):
        return causes.Deadlock(*facts)
    error = errors.OperationTimeout(rules.activity, halt.seconds)
    return causes.Timeout(*facts, halt.seconds, deadlock.is_idle(records), error=error)


def slow_teardowns(records: Sequence[RankRecord]) -> Iterator[causes.SlowTeardown]:
    for record in records:
        if record.hung_in_teardown:
            main = record.reply_later.main if record.reply_later else ThreadView()
            error = errors.OperationTimeout("teardown", None)
            yield causes.SlowTeardown(
                (record.rank,), main.site, main.in_communication, error=error, is_consequence=True
            )


def late_arrival(
    cause: causes.Cause, matching: Matching, rows: Sequence[Row]
) -> causes.LateArrival | None:
    """The ranks that a call's own timeout hits are the ones that did come."""
    if not isinstance(cause, causes.Exceptions) or cause.first.origin is not Origin.BACKEND:
        return None
    rank, raised = cause.ranks[0], cause.first
    before = [each for each in matching.calls[rank] if each.position < raised.position]
    found = matching.find(rank, before[-1].position) if before else None
    if found is None or not isinstance(cause.error, errors.OperationTimeout):
        return None
    issued, matched = found
    lengths = raised.journal_lengths
    since = [part.rank for part in matched.parts if lengths and part.position >= lengths[part.rank]]
    if not (late := tuple(sorted({*matched.absent, *since}))):
        return None
    if (row := next((row for row in rows if late[0] in row.ranks), None)) is None:
        return None
    return causes.LateArrival(late, row.site, cause, issued.call, row, error=cause.error)
