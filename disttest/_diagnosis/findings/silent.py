"""Finds the bugs that neither hang nor raise: races, layouts, diverged replicas, wrong partners."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from disttest._diagnosis import causes
from disttest._evidence import branches, rows
from disttest._evidence.records import RankRecord
from disttest._protocol import events
from disttest._trace.calls import Chain, Family, Site
from disttest._trace.matching import MatchedCalls, Matching

_REDUCTIONS = (Family.ALL_REDUCE, Family.REDUCE, Family.REDUCE_SCATTER)
_WITHOUT_DATA = (Family.BARRIER, Family.MONITORED_BARRIER, Family.NEW_GROUP)


def races(records: Sequence[RankRecord]) -> Iterator[causes.BufferRace]:
    alike: dict[object, dict[int, events.Raced]] = collections.defaultdict(dict)
    for record in records:
        for race in record.races:
            alike[race.site, race.call.site].setdefault(record.rank, race)
    for by_rank in alike.values():
        first = next(iter(by_rank.values()))
        yield causes.BufferRace(tuple(by_rank), first.site, first)


def wrong_layout(records: Sequence[RankRecord], matching: Matching) -> causes.WrongLayout | None:
    for matched in matching.matches:
        if matched.absent or matched.disagreement or not (lane := matched.wrong_lane()):
            continue
        odd = next((each for each in lane if each.order is None), None)
        odd = odd or next(each for each in lane if each.order)
        other = (
            None if odd.order is None else next(each for each in lane if each.order != odd.order)
        )
        ranks = tuple({each.part.rank: None for each in lane if each.order == odd.order})
        table = rows.of_calls(matched, records)
        return causes.WrongLayout(ranks, odd.part.call.site, odd, other, table)
    return None


def diverged_replicas(records: Sequence[RankRecord]) -> causes.ReplicaMismatch | None:
    """The first parameter, at the first step, whose replicas differ."""
    may_have_averaged = any(record.may_have_averaged for record in records)
    seen: dict[tuple[events.ReplicaKey, int], dict[int, tuple[events.Stepped, events.Digest]]] = {}
    for record in records:
        for step in record.steps:
            for digest in step.digests:
                seen.setdefault((digest.key, digest.step), {})[record.rank] = (step, digest)
    for (key, number), by_rank in seen.items():
        was_alone = any(digest.has_stepped_alone for _, digest in by_rank.values())
        if len(by_rank) < len(key.members) or (was_alone and may_have_averaged):
            continue
        sides = collections.defaultdict(list)
        for rank, (_, digest) in by_rank.items():
            sides[digest.value].append(rank)
        usual, *odd_sides = sorted(sides.values(), key=len, reverse=True)
        if odd := tuple(sorted(rank for side in odd_sides for rank in side)):
            site = by_rank[odd[0]][0].site
            return causes.ReplicaMismatch(odd, site, key.name, number, tuple(usual), was_alone)
    return None


def wrong_partners(records: Sequence[RankRecord], matching: Matching) -> causes.Cause | None:
    """Calls that agree in all that the backend sees, but that were not meant for each other."""
    earlier: dict[object, tuple[MatchedCalls, Chain, Chain]] = {}
    for matched in matching.matches:
        if matched.absent or matched.disagreement or not matched.differs_in_origin:
            continue
        if odd := _gathering_other_modules(matched):
            table = rows.of_calls(matched, records)
            return causes.WrongModule(odd, table[0].site, matched, table)
        if (lines := _two_lines(matched)) is None:
            continue
        (ranks, own), (_, other) = lines
        # The root is part of the key, since ranks that take turns at it swap lines by design.
        setting = (matched.call.group, matched.call.root, ranks)
        if before := earlier.get((setting, _line(other), _line(own))):
            first, own_before, other_before = before
            if branches.are_alike(own, own_before) and branches.are_alike(other, other_before):
                table = rows.of_calls(first, records)
                return causes.SwappedCalls(table[0].ranks, table[0].site, table)
        earlier.setdefault((setting, _line(own), _line(other)), (matched, own, other))
    return None


def doubtful_partners(records: Sequence[RankRecord], matching: Matching) -> Iterator[causes.Doubt]:
    """Reductions from different lines. A library's own calls are its own business."""
    seen = set()
    for matched in matching.matches:
        if (
            matched.call.family not in _REDUCTIONS
            or matched.absent
            or not matched.differs_in_origin
        ):
            continue
        sites = frozenset(part.call.site for part in matched.parts if part.rank != part.call.root)
        is_users = all(site and not site.via for site in sites)
        if len(sites) > 1 and is_users and sites not in seen:
            seen.add(sites)
            table = rows.of_calls(matched, records)
            yield causes.DifferentLines(table[0].ranks, table[0].site, table)


def _gathering_other_modules(matched: MatchedCalls) -> tuple[int, ...]:
    subjects = {part.rank: part.call.subject for part in matched.parts if part.call.subject}

    def differing_from(rank: int) -> tuple[int, ...]:
        return tuple(each for each in subjects if subjects[each].differs_from(subjects[rank]))

    return min(map(differing_from, subjects), key=len, default=())


def _two_lines(matched: MatchedCalls) -> list[tuple[tuple[int, ...], Chain]] | None:
    """The ranks on each, with the user's frames."""
    if matched.call.family in _WITHOUT_DATA:
        return None
    sides: dict[object, tuple[tuple[int, ...], Chain]] = {}
    for part in matched.parts:
        if not (chain := tuple(frame for frame in part.call.chain if frame.is_users)):
            return None
        ranks, _ = sides.get(_line(chain), ((), ()))
        sides[_line(chain)] = ((*ranks, part.rank), chain)
    return list(sides.values()) if len(sides) == 2 else None


def _line(chain: Chain) -> Site:
    return chain[-1].site
