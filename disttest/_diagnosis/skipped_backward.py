"""Looks back from a mismatch or a deadlock for a backward pass that only some ranks skipped.

Their later backward passes meet the others' earlier ones, and so all goes well until the loop ends.
"""

from __future__ import annotations

import collections

from disttest._evidence import advice, wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._protocol.training import NoBackward
from disttest._trace.matching import MatchedCalls


def find(cause: Finding, evidence: Evidence) -> Finding | None:
    last = cause.matched
    if last is None or last.call.group is None or last.call.point_to_point:
        return None
    members = last.call.group.members
    skips: dict[tuple[int, bool, int], dict[int, NoBackward]] = collections.defaultdict(dict)
    for rank, skip in evidence.observed(NoBackward):
        if rank in members:  # A forward pass is the closer clue, so it sorts before its batch.
            skips[skip.backward_passes, skip.what == "batch", skip.number][rank] = skip
    for _, by_rank in sorted(skips.items()):
        if len(by_rank) < len(members) and _left_behind(set(by_rank), last, evidence):
            skip, others = by_rank[min(by_rank)], [rank for rank in members if rank not in by_rank]
            return Finding(
                cause.kind,
                tuple(by_rank),
                skip.site,
                f"skipped a backward pass: it fell out of step after {skip.backward_passes} of "
                f"them, when this {skip.what} had none, and ended a backward pass short of "
                f"{wording.ranks(others)}",
                advice=advice.SAME_BACKWARD_PASSES,
                rows=evidence.rows_of(last),
                error=cause.error,
            )
    return None


def _left_behind(short: set[int], last: MatchedCalls, evidence: Evidence) -> bool:
    """Whether the others' backward pass met something else, or they are still in the loop."""
    for matched in (
        each for each in evidence.matching.matches if each.call.group == last.call.group
    ):
        in_backward = {part.rank for part in matched.parts if part.call.in_backward}
        if in_backward and short.isdisjoint(in_backward) and not matched.call.point_to_point:
            return True
    own = {part.call.chain for part in last.parts if part.rank in short}
    earlier = {each.call.chain for each in evidence.matching.calls[min(short)]} - own
    return any(part.call.chain in earlier for part in last.parts if part.rank not in short)
