"""Looks back from a mismatch or a deadlock for the call at which the ranks fell out of step.

A call that one rank makes alone often meets the others' next one, which is of the same kind. All
goes well for a while, and what fails in the end is a line that every rank runs.
"""

from __future__ import annotations

from collections.abc import Sequence

from disttest._evidence import advice, wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._trace.calls import Chain

_MOST_EXTRA_CALLS = 8


def find(cause: Finding, evidence: Evidence) -> Finding | None:
    last, matching = cause.matched, evidence.matching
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
            table = evidence.rows_of(queue[at])
            met = next(row for row in table if others[0] in row.ranks)
            return Finding(
                cause.kind,
                blamed,
                call.site,
                f"the ranks took different paths: only {wording.ranks(callers)} made this "
                f"{wording.operation(call)}, which met the next call of "
                f"{wording.ranks(others)}{wording.at(met.site)}",
                advice=(advice.SAME_PATH, advice.SAME_ORDER),
                rows=table,
                error=cause.error,
            )
    return None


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
