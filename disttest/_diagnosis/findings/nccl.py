"""Finds what gloo has let pass on nccl_sim, but may hang or go wrong on NCCL."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from disttest._diagnosis import causes
from disttest._evidence import rows
from disttest._evidence.records import RankRecord
from disttest._trace import streams
from disttest._trace.calls import NCCL, NCCL_SIM
from disttest._trace.matching import MatchedCalls, Matching


def crossed_tags(records: Sequence[RankRecord], matching: Matching) -> causes.CrossedTags | None:
    """A receive that gets another message than the one with its tag. On real NCCL too."""
    if matching.backends.isdisjoint((NCCL, NCCL_SIM)):
        return None
    by_route: dict[object, list[MatchedCalls]] = collections.defaultdict(list)
    for matched in matching.matches:
        if matched.differs_in_transport and matched.call.tag != matched.parts[1].call.tag:
            by_route[matched.call.group, *(part.rank for part in matched.parts)].append(matched)
    for pairs in by_route.values():
        sends = {matched.call.tag: matched.parts[0] for matched in reversed(pairs)}
        for matched in pairs:
            got, receive = matched.parts
            if meant := sends.get(receive.call.tag):
                table = rows.of_calls(matched, records)
                return causes.CrossedTags(
                    (receive.rank,), receive.call.site, receive, got, meant, table
                )
    return None


def may_hang(
    records: Sequence[RankRecord], matching: Matching, is_over: bool
) -> causes.Cause | None:
    """Until the test `is_over`, only what no later call could put right."""
    if NCCL_SIM not in matching.backends or matching.mismatch:
        return None
    for matched in matching.matches:
        call, parts = matched.call, matched.parts
        is_mixed = matched.differs_in_transport and call.batched != parts[1].call.batched
        if is_mixed and not call.on_stream:
            alone, batched = sorted(parts, key=lambda part: part.call.batched)
            table = rows.of_calls(matched, records)
            return causes.HalfBatched((alone.rank,), alone.call.site, alone, batched, table)
    play = streams.play_simulated(matching)
    if knot := play.knot():
        waiting = [hold.waiting for hold in knot.holds]
        ranks = tuple(sorted({each.rank for each in waiting}))
        table = rows.of_waiting(waiting, records)
        return causes.StreamKnot(ranks, waiting[0].call.site, knot.holds, table)
    firsts = (each for calls in matching.calls for each in calls if each.connects)
    for first in firsts if is_over and not matching.incomplete else ():
        if strangers := play.strangers(first):
            return causes.PartialFirstBatch(strangers, first.call.site, first)
    return None
