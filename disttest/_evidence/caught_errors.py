"""Which calls an error that the test caught can excuse."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from disttest._evidence.records import RankRecord
from disttest._protocol.events import Origin
from disttest._trace.calls import Group
from disttest._trace.matching import Aspect, IssuedCall, MatchedCalls, Matching


class CaughtErrors:
    """The calls whose error the test caught, and those that they have left out of step."""

    def __init__(self, records: Sequence[RankRecord], matching: Matching, is_over: bool) -> None:
        """`is_over` says that every rank has come to the end of the step, with no failure."""
        self._records = records
        failed = [matched for matched in matching.matches if matched.has_failed]
        uncaught = {
            _last_failure(matching.calls[record.rank])
            for record in (records if failed else ())
            if record.failing or any(each.origin is not Origin.OWN for each in record.raised)
        }
        for record in records if failed else ():
            if record.death and not record.struck_on_purpose:  # Its peers may be slow to raise.
                uncaught.update(matching.calls[record.rank][-1:])
        self._caught = {matched for matched in failed if uncaught.isdisjoint(matched.parts)}
        # torch waits for what its C++ issues, so such a call is left unmatched only by an error.
        native = [each for each in matching.incomplete if is_over and each.call.waited_unseen]
        self._native_groups = {each.call.group for each in native}
        self._by_group: dict[Group | None, list[MatchedCalls]] = collections.defaultdict(list)
        for matched in (*self._caught, *native):
            self._by_group[matched.call.group].append(matched)

    def excuse_mismatch(self, matched: MatchedCalls) -> bool:
        call = matched.call
        is_native = any(part.call.waited_unseen for part in matched.parts)
        if matched in self._caught or (is_native and call.group in self._native_groups):
            return True
        # A failed call that met one of another kind was one that some ranks had left out.
        return not call.point_to_point and any(
            each.disagreement is Aspect.FAMILY and each.index < matched.index
            for each in self._by_group.get(call.group, ())
        )

    def excuse_absence(self, matched: MatchedCalls) -> bool:
        """Whether the ranks that never made the call were kept from it by an error."""
        group = matched.call.group
        involved = (*matched.absent, *(part.rank for part in matched.parts))
        results = filter(None, (self._records[rank].result for rank in involved))
        if matched in self._caught or any(group and group.name in each.aborted for each in results):
            return True
        return any(_cut_off(matched, failure) for failure in self._by_group.get(group, ()))

    def came_before(self, rank: int, position: int) -> bool:
        """Whether a call of that rank's had failed by then, and so may have left wrong data."""
        failures = (each for failures in self._by_group.values() for each in failures)
        parts = (part for matched in failures for part in matched.parts)
        return any(part.rank == rank and part.position < position for part in parts)


def _last_failure(calls: Sequence[IssuedCall]) -> IssuedCall | None:
    failed = (each for each in calls if each.failed_at is not None)
    return max(failed, key=lambda each: each.failed_at or 0, default=None)


def _cut_off(unmatched: MatchedCalls, failure: MatchedCalls) -> bool:
    failed_at = {part.rank: part.failed_at for part in failure.parts if part.failed_at is not None}
    if failure.absent or len(failed_at) < len(failure.parts):
        return not {*failure.absent, *failed_at}.isdisjoint(unmatched.absent)
    # All its ranks saw the error, so they are in step again but for what was then in flight.
    return any(part.position < failed_at.get(part.rank, 0) for part in unmatched.parts)
