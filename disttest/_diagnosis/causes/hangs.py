"""Causes in which ranks wait: deadlocks and timeouts."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from disttest import errors
from disttest._diagnosis import stacks, states, wording
from disttest._diagnosis.causes.cause import Cause
from disttest._diagnosis.causes.collectives import SAME_ORDER
from disttest._diagnosis.matching import Matching
from disttest._diagnosis.records import Interrupted, RankRecord, Rules, TimedOut


def deadlock(rows: Sequence[states.Row]) -> Cause:
    odd, *others = rows
    summary = odd.summary_without_site
    if others:
        most = max(others, key=lambda row: (bool(row.call), len(row.ranks)))
        summary += f", with {wording.ranks(most.ranks)} {most.summary}"
    advice = [SAME_ORDER]
    if any(row.call and row.call.point_to_point for row in rows):
        advice.insert(0, "Give each send its receive, with one tag; in a ring, use isend or irecv")
    return Cause(odd.ranks, "Deadlock", summary, odd.site, advice=advice)


def halted(
    halt: TimedOut | Interrupted,
    records: Sequence[RankRecord],
    rows: Sequence[states.Row],
    rules: Rules,
) -> Cause:
    busy = [row for row in rows if row.state.startswith(("running", "stopped"))]
    blamed = (busy or [row for row in rows if row.call] or rows)[0]
    doing = blamed.summary_without_site
    details = _stacks(records, first=blamed.ranks)
    if isinstance(halt, Interrupted):
        summary = f"{halt.reason} during {rules.activity}; it was {doing}"
        return Cause(blamed.ranks, "Interrupted", summary, blamed.site, details)
    return Cause(
        blamed.ranks,
        "OperationTimeout",
        f"{rules.activity} passed its timeout of {halt.seconds:g} s; it was still {doing}",
        blamed.site,
        details,
        errors.OperationTimeout(rules.activity, halt.seconds),
        advice=("If it is only slow, raise --case-timeout or the marker's `timeout`",),
    )


def _stacks(records: Sequence[RankRecord], first: Sequence[int]) -> list[str]:
    ranks_by_stack = collections.defaultdict(list)
    for record in sorted(records, key=lambda record: record.rank not in first):
        if not (record.finished or record.death):
            ranks_by_stack[tuple(stacks.render(record.stack))].append(record.rank)
    lines = []
    for stack, ranks in ranks_by_stack.items():
        lines.append(f"Stack of {wording.ranks(ranks)}:")
        lines.extend(stack or ["  none can be had: it is outside the test, or ignores signals"])
    return lines


def timed_out_on_absence(cause: Cause, matching: Matching, rows: Sequence[states.Row]) -> Cause:
    """The ranks that a group's own timeout hits are the ones that did come."""
    issues = matching.issues[cause.ranks[0]]
    found = matching.find(cause.ranks[0], issues[-1].position) if issues else None
    if cause.kind != "OperationTimeout" or not cause.raised or not found or not found[1].absent:
        return cause
    call, absent = found[0].call, found[1].absent
    row = next(row for row in rows if absent[0] in row.ranks)
    summary = (
        f"{row.summary_without_site}, while {wording.ranks(cause.ranks)} "
        f"timed out waiting for it in {wording.operation(call)}{wording.at(call.site)}"
    )
    details = [f"The traceback is that of rank {cause.ranks[0]}."]
    return dataclasses.replace(cause, ranks=absent, summary=summary, site=row.site, details=details)
