"""The words for the causes in which ranks wait."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from disttest._diagnosis import causes
from disttest._diagnosis.verdict import Verdict
from disttest._evidence import tables, wording
from disttest._evidence.records import RankRecord
from disttest._evidence.rows import Row
from disttest._protocol.events import Activity
from disttest._report import tracebacks
from disttest._report.descriptions import nccl
from disttest._report.descriptions.description import SAME_ORDER, Description, describe
from disttest._trace.calls import Family

_MOST_THREADS = 3
_ADVICE_BY_FAMILY = {
    Family.SEND: "Give each send its receive, with one tag; in a ring, use isend or irecv",
    Family.STORE: "Have some rank set that key, in the same store and with the same prefix",
    Family.NEW_GROUP: "Make every rank call new_group or init_process_group, in the same order",
}
_ADVICE_BY_FAMILY[Family.RECV] = _ADVICE_BY_FAMILY[Family.SEND]


@describe.register
def _deadlock(cause: causes.Deadlock, verdict: Verdict) -> Description:
    summary = _with_the_others(cause.blamed, verdict.rows)
    return Description("Deadlock", summary, advice=_remedies(verdict.rows))


@describe.register
def _timeout(cause: causes.Timeout, verdict: Verdict) -> Description:
    rules, blamed = verdict.rules, cause.blamed
    status = f"was still {tables.phrase(blamed, with_site=False)}"
    if not blamed.is_busy:
        status = f"{'was' if blamed.call else 'had'} {_with_the_others(blamed, verdict.rows)}"
    advice = [f"If it is only slow, raise {rules.timeout_source}"]
    if cause.was_idle:
        advice = ["No rank was computing: find what the stacks above wait for"]
        advice += [] if blamed.is_busy else _remedies(verdict.rows)
    if rules.ends_by_exit:
        advice = [
            "Stop each thread that is no daemon before its test ends, and let exit handlers return"
        ]
    return Description(
        "OperationTimeout",
        f"{rules.activity} passed its timeout of {cause.seconds:g} s; it {status}",
        [*_open_threads(verdict.records), *_stacks(verdict.records, first=cause.ranks)],
        advice,
    )


@describe.register
def _interruption(cause: causes.Interruption, verdict: Verdict) -> Description:
    status = tables.phrase(cause.blamed, with_site=False)
    summary = f"{cause.reason} during {verdict.rules.activity}; it was {status}"
    return Description("Interrupted", summary, _stacks(verdict.records, first=cause.ranks))


@describe.register
def _slow_teardown(cause: causes.SlowTeardown, verdict: Verdict) -> Description:
    return Description("OperationTimeout", "its teardown did not end, and so it was killed")


@describe.register
def _late_arrival(cause: causes.LateArrival, verdict: Verdict) -> Description:
    punctual, call = cause.timed_out, cause.call
    has_come = cause.late.call is not None or not cause.late.is_busy
    status = "came too late" if has_come and cause.late.site else tables.phrase(cause.late, False)
    return Description(
        "OperationTimeout",
        f"{status}, while {wording.ranks(punctual.ranks)} timed out waiting for it in "
        f"{wording.operation(call)}{wording.at(call.site)}",
        [f"The traceback is that of rank {punctual.ranks[0]}."],
        (f"Find what held up {wording.ranks(cause.ranks)}", SAME_ORDER),
        traceback=punctual.first.report,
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
    ordinary = (call for call in calls if not (call.point_to_point and call.has_nccl_rules))
    advice = [_ADVICE_BY_FAMILY.get(call.family, SAME_ORDER) for call in ordinary]
    if any(call.point_to_point and call.has_nccl_rules for call in calls):
        advice.append("Give each send its receive")
    return list(dict.fromkeys([*advice, *nccl.rule_and_remedy(calls)]))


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
            ranks_by_stack[tuple(tracebacks.render(record.stack))].append(record.rank)
    lines = []
    for stack, ranks in ranks_by_stack.items():
        lines.append(f"Stack of {wording.ranks(ranks)}:")
        lines.extend(stack or ["  none can be had: it is outside the test, or ignores signals"])
    return lines
