"""Compares the ranks' calls of new_group, which torch tells apart only by their order."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from disttest._dry_run.messages import NewGroup
from disttest._dry_run.schedules import Members, Schedule
from disttest._trace.calls import NEW_GROUP_QUEUE, Call, Group
from disttest._trace.matching import IssuedCall, MatchedCalls, find_disagreement


class RankProgress(NamedTuple):
    """One rank, as far as it has been replayed."""

    rank: int
    schedule: Schedule
    position: int


def first_fault(
    ranks: Sequence[RankProgress], has_ended: Callable[[int], bool]
) -> MatchedCalls | None:
    """The first on which ranks disagree, or else the first that a rank ended without."""
    alike: dict[tuple[int, int], list[RankProgress]] = collections.defaultdict(list)
    for progress in ranks:
        made = sum(count for _, count in _runs_made(progress))
        alike[id(progress.schedule.new_groups), made].append(progress)
    skipped = None
    for index in range(max(made for _, made in alike)):
        present = [same for (_, made), same in alike.items() if made > index]
        entries = [same[0].schedule.new_groups[index] for same in present]
        if len({entry.world for entry in entries}) > 1:  # The count has started again for some.
            break
        differs = len({entry.listed for entry in entries}) > 1
        if differs or (skipped is None and len(present) < len(alike)):
            matched = _matched(ranks, present, entries, index)
            if matched.disagreement:
                return matched
            skipped = skipped or (matched if matched.absent else None)
    return skipped if skipped and all(map(has_ended, skipped.absent)) else None


def _runs_made(progress: RankProgress) -> Iterator[tuple[int, int]]:
    """The position and the length of each."""
    schedule = progress.schedule
    for position, run in schedule.program.new_group_runs:
        if position < progress.position:
            yield position, schedule.new_group_runs[run]


def _matched(
    ranks: Sequence[RankProgress],
    present: list[list[RankProgress]],
    entries: list[NewGroup],
    index: int,
) -> MatchedCalls:
    queue = Group(f"{NEW_GROUP_QUEUE} {entries[0].world}", Members(range(len(ranks))), "")
    parts = []
    for same, entry in zip(present, entries, strict=True):
        call = dataclasses.replace(entry.template, group=queue, listed=Members(entry.listed))
        parts += [_issued(progress, call, index) for progress in same]
    parts.sort(key=lambda part: part.rank)
    absent = tuple(sorted(set(queue.members) - {part.rank for part in parts}))
    return MatchedCalls(parts, absent, find_disagreement(parts))


def _issued(progress: RankProgress, call: Call, index: int) -> IssuedCall:
    left = index
    for position, count in _runs_made(progress):
        if (left := left - count) < 0:
            return IssuedCall(progress.rank, position, call, index + 1)
    raise AssertionError("the rank has not made that call")
