"""Looks back from a mismatch or a deadlock for the call at which the ranks fell out of step.

A call that one rank makes alone often meets the others' next one, which is of the same kind. All
goes well for a while, and what fails in the end is a line that every rank runs.
"""

from __future__ import annotations

from collections.abc import Sequence

from disttest._diagnosis import causes
from disttest._evidence import rows
from disttest._evidence.records import RankRecord
from disttest._trace.calls import Chain
from disttest._trace.matching import MatchedCalls, Matching

_MOST_EXTRA_CALLS = 8


def find(
    cause: causes.Cause, matching: Matching, records: Sequence[RankRecord]
) -> causes.OutOfStep | None:
    last = _failing_call(cause, matching)
    if last is None or last.call.group is None or last.call.point_to_point:
        return None
    same_queue = (each for each in matching.matches if each.call.group == last.call.group)
    queue = [each for each in same_queue if not each.call.point_to_point]
    queue = queue[: queue.index(last) + 1]
    paths: dict[int, list[Chain]] = {rank: [] for rank in last.call.group.members}
    for part in (part for matched in queue for part in matched.parts):
        paths[part.rank].append(part.call.chain)
    distinct = list(dict.fromkeys(map(tuple, paths.values())))
    if len(distinct) != 2:
        return None
    for ahead, behind in (distinct, distinct[::-1]):
        if len(ahead) == len(queue) and (at := _first_extra(ahead, behind)) is not None:
            callers = tuple(rank for rank, path in paths.items() if tuple(path) == ahead)
            others = tuple(rank for rank, path in paths.items() if tuple(path) != ahead)
            call = next(part.call for part in queue[at].parts if tuple(paths[part.rank]) == ahead)
            blamed = callers if len(callers) <= len(others) else others
            table = rows.of_calls(queue[at], records)
            return causes.OutOfStep(
                blamed, call.site, call, callers, others, table, cause, error=cause.error
            )
    return None


def _failing_call(cause: causes.Cause, matching: Matching) -> MatchedCalls | None:
    if isinstance(cause, causes.Mismatch | causes.Unmatched):
        return cause.matched
    return next(iter(matching.incomplete), None) if isinstance(cause, causes.Deadlock) else None


def _first_extra(ahead: Sequence[Chain], behind: Sequence[Chain]) -> int | None:
    """The index from which `ahead` is `behind` with a few calls put in front, if there is one."""
    last = len(ahead) - 1
    for shift in range(1, min(_MOST_EXTRA_CALLS, last) + 1):
        start = last + 1
        while start > shift and ahead[start - 1] == behind[start - 1 - shift]:
            start -= 1
            extra = start - shift
            is_new = ahead[extra] != behind[extra]
            if is_new and ahead[extra - 1 : extra] == behind[extra - 1 : extra]:
                return extra
    return None
