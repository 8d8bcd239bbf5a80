"""Who is to blame when ranks wait: in a deadlock, at a timeout or on a signal."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from disttest import errors
from disttest._diagnosis import deadlock
from disttest._diagnosis.failures import Exceptions
from disttest._evidence import advice, stacks, tables, wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._evidence.records import Deadlocked, Halt, Interrupted, RankRecord
from disttest._evidence.rows import Row
from disttest._evidence.waits import Wait
from disttest._frozen import frozen
from disttest._protocol.events import Activity, Origin, ThreadView
from disttest._trace.calls import Family
from disttest._trace.matching import IssuedCall

_MOST_THREADS = 3
_ADVICE_BY_FAMILY = {
    Family.SEND: "Give each send its receive, with one tag; in a ring, use isend or irecv",
    Family.STORE: "Have some rank set that key, in the same store and with the same prefix",
    Family.NEW_GROUP: "Make every rank call new_group or init_process_group, in the same order",
}
_ADVICE_BY_FAMILY[Family.RECV] = _ADVICE_BY_FAMILY[Family.SEND]


@frozen
class Hang(Finding):
    """A wait for ranks that did not get to the end of the step."""

    stuck: tuple[int, ...]
    """Every rank that is to blame for not going on, in whatever row."""
    in_communication: bool
    """None of those was busy with anything else."""


class Timeout(Hang):
    """A hang that lasted until the step's deadline."""


@frozen
class Interruption(Hang):
    """A signal that ended the step, and with it the run."""

    reason: str


@frozen
class LateArrival(Finding):
    """A rank's absence from a call when that call's own timeout hit the others."""

    timed_out: Exceptions


def halted(halt: Halt, evidence: Evidence) -> Hang:
    records, rules, rows, waits = evidence.records, evidence.rules, evidence.rows, evidence.waits
    failed = {each.rank for each in records if each.has_failed or rules.died_badly(each)}
    explained = failed | waits.held_up_by(failed) if failed else set()
    suspects = [row for row in rows if not explained.issuperset(row.ranks)] or list(rows)
    waiting = waits.by_rank()
    busy = [row for row in suspects if row.is_busy]
    is_cycle = not failed and any(wait.hopeless for wait in waiting.values())
    blamed = (busy or [row for row in suspects if is_cycle or row.call] or suspects)[0]
    stuck = tuple(rank for row in busy or [blamed] for rank in row.ranks)
    if isinstance(halt, Interrupted):
        summary = f"{halt.reason} during {rules.activity}; it was {tables.phrase(blamed, False)}"
        facts = ("Interrupted", blamed.ranks, blamed.site, summary, stuck, False, halt.reason)
        return Interruption(*facts, details=_stacks(records, first=blamed.ranks))
    for rank, wait in waiting.items():
        if wait.dropped and not busy:
            return _dropped_handle(wait.dropped, next(row for row in rows if rank in row.ranks))
        dead = [each for each in wait.absent if records[each].death]
        if dead and wait.given_up and not (busy or failed):
            return _left_waiting(next(row for row in rows if rank in row.ranks), wait, dead)
    if isinstance(halt, Deadlocked):
        return Hang(
            "Deadlock",
            blamed.ranks,
            blamed.site,
            _with_the_others(blamed, rows),
            stuck,
            in_communication=True,
            advice=_remedies(rows),
            matched=next(iter(evidence.matching.incomplete), None),
        )
    return _timeout(blamed, stuck, halt.seconds, evidence)


def slow_teardowns(records: Sequence[RankRecord]) -> Iterator[Hang]:
    for record in (each for each in records if each.hung_in_teardown):
        main = record.reply_later.main if record.reply_later else ThreadView()
        yield Hang(
            "OperationTimeout",
            (record.rank,),
            main.site,
            "its teardown did not end, and so it was killed",
            (record.rank,),
            main.in_communication,
            error=errors.OperationTimeout("teardown", None),
            is_consequence=True,
        )


def late_arrival(cause: Finding, evidence: Evidence) -> LateArrival | None:
    """The ranks that a call's own timeout hits are the ones that did come."""
    if not isinstance(cause, Exceptions) or cause.first.origin is not Origin.BACKEND:
        return None
    rank, raised, matching = cause.ranks[0], cause.first, evidence.matching
    before = [each for each in matching.calls[rank] if each.position < raised.position]
    found = matching.find(rank, before[-1].position) if before else None
    if found is None or not isinstance(cause.error, errors.OperationTimeout):
        return None
    issued, matched = found
    lengths = raised.journal_lengths
    since = [part.rank for part in matched.parts if lengths and part.position >= lengths[part.rank]]
    late = tuple(sorted({*matched.absent, *since}))
    if (row := next((row for row in evidence.rows if late and late[0] in row.ranks), None)) is None:
        return None
    has_come = row.call is not None or not row.is_busy
    doing = "came too late" if has_come and row.site else tables.phrase(row, False)
    return LateArrival(
        "OperationTimeout",
        late,
        row.site,
        f"{doing}, while {wording.ranks(cause.ranks)} timed out waiting for it in "
        f"{wording.operation(issued.call)}{wording.at(issued.call.site)}",
        cause,
        details=[f"The traceback is that of rank {rank}."],
        advice=(f"Find what held up {wording.ranks(late)}", advice.SAME_ORDER),
        traceback=raised.report,
        error=cause.error,
    )


def _dropped_handle(dropped: IssuedCall, waiting: Row) -> Hang:
    name = "isend" if dropped.call.family == Family.SEND else "irecv"
    return Hang(
        "Deadlock",
        (dropped.rank,),
        dropped.call.site,
        f"dropped the handle of this {name} without waiting for it, which cancels it; that left "
        f"{wording.ranks(waiting.ranks)} {tables.phrase(waiting)}",
        (dropped.rank,),
        in_communication=True,
        advice=(f"Keep every handle that {name} returns, in a list if need be, and wait for each",),
    )


def _left_waiting(row: Row, wait: Wait, dead: Sequence[int]) -> Hang:
    return Hang(
        "Deadlock",
        row.ranks,
        row.site,
        f"still waiting in {wording.operation(wait.call)}, which {wording.ranks(wait.given_up)} "
        f"gave up when {wording.ranks(dead)} died; only a dead rank's neighbours get an error",
        row.ranks,
        in_communication=True,
        advice=("Give the group a short timeout, or end all ranks with faults.kill_job",),
    )


def _timeout(blamed: Row, stuck: tuple[int, ...], seconds: float, evidence: Evidence) -> Timeout:
    records, rules = evidence.records, evidence.rules
    doing = f"was still {tables.phrase(blamed, with_site=False)}"
    if not blamed.is_busy:
        doing = f"{'was' if blamed.call else 'had'} {_with_the_others(blamed, evidence.rows)}"
    remedies = [f"If it is only slow, raise {rules.timeout_source}"]
    if deadlock.is_idle(records):
        remedies = ["No rank was computing: find what the stacks above wait for"]
        remedies += [] if blamed.is_busy else _remedies(evidence.rows)
    if rules.ends_by_exit:
        remedies = [
            "Stop each thread that is no daemon before its test ends, and let exit handlers return"
        ]
    replies = (records[rank].reply for rank in stuck)
    return Timeout(
        "OperationTimeout",
        blamed.ranks,
        blamed.site,
        f"{rules.activity} passed its timeout of {seconds:g} s; it {doing}",
        stuck,
        not blamed.is_busy or all(reply and reply.main.in_communication for reply in replies),
        details=[*_open_threads(records), *_stacks(records, first=blamed.ranks)],
        advice=remedies,
        error=errors.OperationTimeout(rules.activity, seconds),
    )


def looks_stuck(records: Sequence[RankRecord], rows: Sequence[Row]) -> list[str]:
    """For a gang that stands still, but that cannot be called deadlocked."""
    reasons = list(_open_threads(records))
    reasons += [
        f"The main thread of {wording.ranks(row.ranks)}{wording.at(row.site)} keeps the verdict "
        "open: it may yet go on."
        for row in rows
        if row.is_busy
    ]
    unknown = "The verdict stays open: the wait has a short timeout, or may end from outside."
    return [*tables.render(rows), *(reasons or [unknown])]


def _with_the_others(odd: Row, rows: Sequence[Row]) -> str:
    summary = tables.phrase(odd, with_site=False)
    if others := [row for row in rows if row != odd]:
        most = max(others, key=lambda row: (bool(row.call), len(row.ranks)))
        summary += f", with {wording.ranks(most.ranks)} {tables.phrase(most)}"
    return summary


def _remedies(rows: Sequence[Row]) -> list[str]:
    calls = [row.call for row in rows if row.call]
    ordinary = (call for call in calls if not (call.point_to_point and call.rules.is_ordered))
    remedies = [_ADVICE_BY_FAMILY.get(call.family, advice.SAME_ORDER) for call in ordinary]
    if any(call.point_to_point and call.rules.is_ordered for call in calls):
        remedies.append("Give each send its receive")
    return list(dict.fromkeys([*remedies, *advice.nccl_rule(calls)]))


def _open_threads(records: Sequence[RankRecord]) -> Iterator[str]:
    ranks_by_thread = collections.defaultdict(list)
    for record in records:
        for thread in record.reply.others if record.reply else ():
            if thread.activity is Activity.RUNNING:
                ranks_by_thread[thread.name, thread.site].append(record.rank)
    for (name, site), ranks in list(ranks_by_thread.items())[:_MOST_THREADS]:
        yield (
            f"Thread {name!r} of {wording.ranks(ranks)}{wording.at(site)} keeps the verdict open: "
            "it may yet issue a call."
        )


def _stacks(records: Sequence[RankRecord], first: Sequence[int]) -> list[str]:
    ranks_by_stack = collections.defaultdict(list)
    for record in sorted(records, key=lambda record: record.rank not in first):
        has_left = record.finished or record.death or record.has_failed or not record.takes_part
        if not has_left or (record.stack and not record.death):
            ranks_by_stack[tuple(stacks.render(record.stack))].append(record.rank)
    lines = []
    for stack, ranks in ranks_by_stack.items():
        lines.append(f"Stack of {wording.ranks(ranks)}:")
        lines.extend(stack or ["  none can be had: it is outside the test, or ignores signals"])
    return lines
