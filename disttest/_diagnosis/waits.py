"""What each thread of a rank waits for, and whether that can still come."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from disttest._diagnosis.matching import Aspect, IssuedCall, MatchedCalls, Matching
from disttest._diagnosis.records import RankRecord
from disttest._protocol.calls import Call, Family
from disttest._protocol.events import Activity, ProbeReply, ThreadView


@dataclasses.dataclass(frozen=True)
class Wait:
    """One thread's wait for other ranks."""

    call: Call
    absent: tuple[int, ...] = ()
    """The ranks that have not come to it."""
    hopeless: bool = False
    """It cannot end unless another rank issues something."""
    may_be_working: bool = False
    """It may be able to end all the same, in which case the gang is not idle."""
    host_is_free: bool = False
    """Only the rank's CUDA stream is known to wait."""
    dropped: IssuedCall | None = None
    """The partner's call, which was cancelled when its handle went."""


class Waits:
    """The waits of a gang, as the last probes found them."""

    def __init__(
        self, records: Sequence[RankRecord], matching: Matching, check_collectives: bool
    ) -> None:
        self._records = records
        self._matching = matching
        self._check_collectives = check_collectives
        self._replies = {each.rank: each.reply for each in records if each.reply}
        self.on_streams = _stream_waits(matching, self._replies, check_collectives)

    def by_rank(self) -> dict[int, Wait]:
        """What holds up each rank that has neither finished nor failed."""
        found = {}
        for record in self._records:
            if record.finished or record.death or record.has_failed or record.frozen_on_purpose:
                continue
            if wait := self.on_streams.get(record.rank) or self._of_main_thread(record.rank):
                found[record.rank] = wait
        return found

    def held_up_by(self, culprits: set[int]) -> set[int]:
        """The ranks that wait for one of those, or for a rank that does."""
        hopeless = {rank: wait for rank, wait in self.by_rank().items() if wait.hopeless}
        held: set[int] = set()
        while more := {
            rank
            for rank, wait in hopeless.items()
            if rank not in held and (not wait.absent or (culprits | held).intersection(wait.absent))
        }:
            held |= more
        return held

    def of_thread(self, rank: int, thread: ThreadView) -> Wait | None:
        if thread.activity is Activity.WAITS_IN_TORCH and not self._replies[rank].saw_error:
            return self._native_wait(rank)
        if thread.call is None:
            return None
        if thread.activity is Activity.CREATES_GROUP:
            return _rendezvous_wait(thread.call, self._replies)
        if thread.activity is Activity.WAITS_FOR_KEYS:
            others = tuple(each.rank for each in self._records if each.rank != rank)
            return Wait(thread.call, others, hopeless=not thread.uncertain, may_be_working=True)
        if found := self._matching.find(rank, thread.position):
            return self._wait_for(*found, unsure=thread.uncertain)
        return Wait(thread.call)

    def _of_main_thread(self, rank: int) -> Wait | None:
        if (reply := self._replies.get(rank)) is None:
            return None
        if reply.main.activity is not Activity.WAITS_FOR_THREAD:
            return self.of_thread(rank, reply.main)
        waits = filter(None, (self.of_thread(rank, thread) for thread in reply.others))
        return max(waits, key=lambda wait: wait.hopeless, default=None)

    def _native_wait(self, rank: int) -> Wait | None:
        for issued in self._matching.calls[rank]:
            if issued.call.point_to_point or issued.call.family == Family.NEW_GROUP:
                continue
            found = self._matching.find(rank, issued.position)
            if found and (wait := self._wait_for(*found, unsure=True)).hopeless:
                return wait
        return None

    def _wait_for(self, issued: IssuedCall, matched: MatchedCalls, unsure: bool) -> Wait:
        call = issued.call
        dropped = next((part for part in matched.parts if part.dropped), None)
        if dropped is not None and not matched.guessed:
            return Wait(call, (dropped.rank,), hopeless=True, dropped=dropped)
        garbled = _is_garbled(matched, self._check_collectives)
        # In these, data may flow between the ranks that are present.
        partial = call.root is not None or call.family == Family.ALL_TO_ALL
        flows = partial and len(matched.parts) > 1 and call.root not in matched.absent
        may_work = unsure or matched.guessed or flows or (garbled and not self._check_collectives)
        return Wait(call, matched.absent, garbled or bool(matched.absent), may_work)


def _is_garbled(matched: MatchedCalls, check_collectives: bool) -> bool:
    aspect = matched.disagreement
    return aspect is not None and (check_collectives or aspect is Aspect.FAMILY)


def _rendezvous_wait(call: Call, replies: Mapping[int, ProbeReply]) -> Wait:
    group = call.group
    assert group is not None

    def has_come(rank: int) -> bool:
        if (reply := replies.get(rank)) is None:
            return False
        return group.name in reply.group_timeouts or any(
            thread.activity is Activity.CREATES_GROUP and thread.call and thread.call.group == group
            for thread in (reply.main, *reply.others)
        )

    absent = tuple(rank for rank in group.members if not has_come(rank))
    return Wait(call, absent, hopeless=bool(absent))


def _stream_waits(
    matching: Matching, replies: Mapping[int, ProbeReply], check_collectives: bool
) -> dict[int, Wait]:
    """NCCL's calls return at once, so play the streams forward to see where each one sticks."""
    draining = {rank for rank, each in replies.items() if each.main.activity is Activity.DRAINS_GPU}
    queues: dict[int, list[tuple[float, IssuedCall, MatchedCalls]]] = {}
    for rank, calls in enumerate(matching.calls):
        # Work on one stream does not hold up another.
        has_one_stream = len({issued.call.stream for issued in calls} - {None}) <= 1
        queue = []
        for issued in calls:
            call = issued.call
            found = call.on_stream and matching.find(rank, issued.position)
            # What a rank only gives may fit in a buffer, and so not hold up its stream.
            only_gives = call.family == Family.SEND or call.root is not None
            if found and issued.waited_at is not None and has_one_stream and not only_gives:
                queue.append((float(issued.waited_at), *found))
            elif found and rank in draining:
                queue.append((math.inf, *found))
        queues[rank] = sorted(queue, key=lambda entry: entry[0], reverse=True)

    def missing(matched: MatchedCalls) -> tuple[int, ...]:
        behind = (
            part.rank
            for part in matched.parts
            if queues[part.rank] and queues[part.rank][-1][0] < part.position
        )
        return (*matched.absent, *behind)

    def can_end(matched: MatchedCalls) -> bool:
        return not missing(matched) and not _is_garbled(matched, check_collectives)

    while ready := [queue for queue in queues.values() if queue and can_end(queue[-1][2])]:
        for queue in ready:
            queue.pop()
    return {
        rank: Wait(
            queue[-1][1].call, missing(queue[-1][2]), True, host_is_free=rank not in draining
        )
        for rank, queue in queues.items()
        if queue
    }
