"""What each thread of a rank waits for, and whether that can still come."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from disttest import _backends
from disttest._evidence.records import RankRecord, Rules
from disttest._frozen import frozen
from disttest._protocol.events import LEAST_STALL, Activity, ProbeReply, ThreadView
from disttest._trace import streams
from disttest._trace.calls import NEW_GROUP_QUEUE, Call, Family
from disttest._trace.matching import Aspect, IssuedCall, MatchedCalls, Matching

# Small messages get through in spite of NCCL's rules, and a long kernel is no hang.
_STALL_THAT_PROVES_THE_WORST = 8.0


@frozen
class Wait:
    """One thread's wait for other ranks."""

    call: Call
    absent: tuple[int, ...] = ()
    """The ranks that have not come to it."""
    hopeless: bool = False
    """It cannot end unless another rank issues something."""
    may_be_working: bool = False
    """It may be able to end all the same, in which case the gang is not idle."""
    dropped: IssuedCall | None = None
    """The partner's call, which was cancelled when its handle went."""
    given_up: tuple[int, ...] = ()
    """The ranks on which the same call has raised."""


class Waits:
    """The waits of a gang, as the last probes found them."""

    def __init__(self, records: Sequence[RankRecord], matching: Matching, rules: Rules) -> None:
        self._records = records
        self._matching = matching
        self._rules = rules
        self._replies = {each.rank: each.reply for each in records if each.reply}
        self.on_streams: dict[int, Wait] = {}
        """For each rank whose main thread waits for a GPU that is stuck."""
        if _backends.NCCL.name in matching.backends:
            self._replay = self._replay_streams()
            waits = {rank: self._on_stream(rank, each.main) for rank, each in self._replies.items()}
            self.on_streams = {rank: wait for rank, wait in waits.items() if wait}

    def by_rank(self) -> dict[int, Wait]:
        """What holds up each rank that has neither finished nor failed."""
        found = {}
        for record in filter(lambda each: each.was_at_work, self._records):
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
        if thread.activity is Activity.WAITS_IN_TORCH:
            return self._native_wait(rank)
        if thread.call is None:
            return None
        if thread.activity is Activity.CREATES_GROUP:
            return self._recorded_wait(rank, thread.call) or _rendezvous_wait(
                thread.call, self._replies
            )
        if thread.activity is Activity.WAITS_FOR_KEYS:
            others = tuple(each.rank for each in self._records if each.rank != rank)
            may_come = thread.uncertain or any(each.has_helpers for each in self._replies.values())
            return Wait(thread.call, others, hopeless=not may_come, may_be_working=True)
        if thread.call.rules.on_stream and _backends.NCCL.name in self._matching.backends:
            return self._on_stream(rank, thread) or Wait(thread.call)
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

    def _recorded_wait(self, rank: int, call: Call) -> Wait | None:
        """That in a split, a shrink or a reconfiguration, for which the journals tell who came."""
        if call.group is None or not call.group.name.startswith(NEW_GROUP_QUEUE):
            return None
        own = (each for each in reversed(self._matching.calls[rank]) if each.call == call)
        found = next((self._matching.find(rank, each.position) for each in own), None)
        absent = found[1].absent if found else ()
        return Wait(call, absent, hopeless=bool(absent))

    def _native_wait(self, rank: int) -> Wait | None:
        calls = self._matching.calls[rank]
        failed_groups = {each.call.group for each in calls if each.failed_at is not None}
        for issued in calls:
            call = issued.call
            is_over = call.group in failed_groups or call.family == Family.NEW_GROUP
            if call.point_to_point or call.rules.on_stream or is_over:
                continue
            found = self._matching.find(rank, issued.position)
            if found and (wait := self._wait_for(*found, unsure=True)).hopeless:
                return wait
        return None

    def _replay_streams(self) -> streams.StreamReplay:
        stalls = [
            reply.main.stalled_for
            for rank, reply in self._replies.items()
            if self._records[rank].was_at_work
        ]
        is_worst_case = min(stalls, default=0) >= _STALL_THAT_PROVES_THE_WORST

        def can_meet(matched: MatchedCalls) -> bool:
            is_apart = is_worst_case and matched.is_on_two_communicators
            return not (matched.absent or is_apart or self._is_garbled(matched))

        return streams.StreamReplay(self._matching, _backends.NCCL, is_worst_case, can_meet)

    def _on_stream(self, rank: int, thread: ThreadView) -> Wait | None:
        """A host that is still working may yet abort the group, so only a blocked one waits."""
        if self._replies[rank].has_aborted:
            return None
        replay, is_stalled = self._replay, thread.stalled_for >= LEAST_STALL
        inside = (
            thread.activity is Activity.WAITS_FOR_CALL
            and thread.call
            and thread.call.rules.on_stream
        )
        found = self._matching.find(rank, thread.position) if inside else None
        if found and (unconnected := replay.unconnected(found[0])):
            return Wait(found[0].call, unconnected, hopeless=True)
        drains = thread.activity in (Activity.WAITS_FOR_GPU, Activity.DRAINS_GPU)

        def is_awaited(launch: streams.Launch) -> bool:
            call = launch.first.call
            is_waited = launch.waited_at is not None or call.waited_unseen or call.is_functional
            return drains or (is_stalled and (is_waited or found in launch.parts))

        stuck = [each for each in replay.launches[rank] if each.is_kernel and not each.has_ended]
        if not (awaited := list(filter(is_awaited, stuck))):
            return None
        running = (each for each in (*awaited, *stuck) if each.has_started)
        issued, absent = replay.unmet(next(running, awaited[0]))
        return Wait(issued.call, absent, hopeless=True)

    def _wait_for(self, issued: IssuedCall, matched: MatchedCalls, unsure: bool) -> Wait:
        call = issued.call
        dropped = next((part for part in matched.parts if part.dropped), None)
        if dropped is not None and not matched.guessed:
            return Wait(call, (dropped.rank,), hopeless=True, dropped=dropped)
        garbled = self._is_garbled(matched)
        # In these, data may flow between the ranks that are present.
        partial = call.root is not None or call.family == Family.ALL_TO_ALL
        flows = partial and len(matched.parts) > 1 and call.root not in matched.absent
        may_work = (
            unsure
            or matched.guessed
            or flows
            or (garbled and not self._rules.minds(matched.disagreement))
        )
        given_up = tuple(part.rank for part in matched.parts if part.failed_at is not None)
        return Wait(call, matched.absent, garbled or bool(matched.absent), may_work, None, given_up)

    def _is_garbled(self, matched: MatchedCalls) -> bool:
        return matched.disagreement is Aspect.FAMILY or self._rules.minds(matched.disagreement)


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
