"""Decides whether no rank can ever go on. When in doubt, the answer is no."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from disttest._diagnosis.matching import IssuedCall, MatchedCalls, Matching
from disttest._diagnosis.records import RankRecord, Rules
from disttest._protocol import events
from disttest._protocol.calls import SEND, Call

# A test that sets a shorter limit than this may well be waiting for the timeout error.
SHORT_TIMEOUT = 60.0
# The share of a core below which a process is only polling.
_IDLE_LOAD = 0.02


@dataclasses.dataclass(frozen=True)
class Wait:
    call: Call
    absent: tuple[int, ...] = ()
    """The ranks that have not come to it."""
    hopeless: bool = False
    """It cannot end unless another rank issues something."""
    may_be_working: bool = False
    """It may be able to end all the same, in which case the gang is not idle."""
    host_is_free: bool = False
    """Only the rank's CUDA stream is known to wait."""


def waits(
    records: Sequence[RankRecord], matching: Matching, check_collectives: bool
) -> dict[int, Wait]:
    """What each rank that has not finished was last seen to wait for."""
    sights = {each.rank: each.sight for each in records if each.sight}
    found = _stream_waits(matching, sights, check_collectives)
    for rank, sight in sights.items():
        if wait := _host_wait(rank, sight, sights, matching, check_collectives):
            found.setdefault(rank, wait)
    return {rank: wait for rank, wait in found.items() if not _has_left(records[rank])}


def is_deadlock(
    records: Sequence[RankRecord],
    earlier: Sequence[events.ProbeReply | None],
    matching: Matching,
    rules: Rules,
) -> bool:
    """`earlier` holds the answers to the look before the one in the records."""
    found = waits(records, matching, rules.check_collectives)
    longest_expected = SHORT_TIMEOUT if rules.check_collectives else rules.timeout
    unblocked_hosts = {record.rank for record in records if record.gone}
    unblocked_hosts |= {rank for rank, wait in found.items() if wait.host_is_free}
    load = 0.0
    for record, before in zip(records, earlier, strict=True):
        if record.gone or record.frozen_on_purpose:
            continue
        sight = record.sight
        if sight is None or before is None or sight != before or sight.other_threads:
            return False
        load = max(load, (sight.cpu_seconds - before.cpu_seconds) / (sight.time - before.time))
        wait = found.get(record.rank)
        if wait is None and (record.finished or sight.drains_gpu):
            continue
        if wait is None or not wait.hopeless or _limit(wait.call, sight) < longest_expected:
            return False
        # Unlike a wait on a stream, one on the host ends when a peer's host comes, or dies.
        if not wait.call.on_stream and unblocked_hosts.intersection(wait.absent):
            return False
    return bool(found) and (load < _IDLE_LOAD or not any(w.may_be_working for w in found.values()))


def _has_left(record: RankRecord) -> bool:
    return bool(record.finished or record.death or record.has_failed or record.frozen_on_purpose)


def _limit(call: Call, sight: events.ProbeReply) -> float:
    of_group = sight.group_timeouts.get(call.group.name) if call.group else None
    limits = (sight.timeout, call.timeout, of_group)
    return min((limit for limit in limits if limit is not None), default=math.inf)


def _is_garbled(meeting: MatchedCalls, check_collectives: bool) -> bool:
    aspect = meeting.disagreement
    return aspect is not None and (check_collectives or aspect == "family")


def _wait_for(
    issue: IssuedCall, meeting: MatchedCalls, check_collectives: bool, unsure: bool
) -> Wait:
    garbled = _is_garbled(meeting, check_collectives)
    # In these, data may flow between the ranks that are present.
    partial = issue.call.root is not None or issue.call.family == "all_to_all"
    flows = partial and len(meeting.parts) > 1 and issue.call.root not in meeting.absent
    may_work = (unsure or meeting.guessed or flows) or (garbled and not check_collectives)
    return Wait(issue.call, meeting.absent, garbled or bool(meeting.absent), may_work)


def _host_wait(
    rank: int,
    sight: events.ProbeReply,
    sights: dict[int, events.ProbeReply],
    matching: Matching,
    check_collectives: bool,
) -> Wait | None:
    if sight.creates is not None:
        return _rendezvous_wait(sight.creates, sights)
    if sight.waits_for is not None:
        if found := matching.find(rank, sight.waits_for):
            return _wait_for(*found, check_collectives, unsure=sight.waits_in_torch)
        issue = matching.issue_at(rank, sight.waits_for)
        return Wait(issue.call) if issue else None
    if sight.waits_in_torch and not sight.saw_error:
        for issue in matching.issues[rank]:
            found = None if issue.call.point_to_point else matching.find(rank, issue.position)
            if found and (wait := _wait_for(*found, check_collectives, unsure=True)).hopeless:
                return wait
    return None


def _rendezvous_wait(call: Call, sights: dict[int, events.ProbeReply]) -> Wait:
    group = call.group
    assert group is not None

    def has_come(rank: int) -> bool:
        sight = sights.get(rank)
        if sight is None:
            return False
        return group.name in sight.group_timeouts or (
            sight.creates is not None and sight.creates.group == group
        )

    absent = tuple(rank for rank in group.members if not has_come(rank))
    return Wait(call, absent, hopeless=bool(absent))


def _stream_waits(
    matching: Matching, sights: dict[int, events.ProbeReply], check_collectives: bool
) -> dict[int, Wait]:
    """NCCL's calls return at once, so play the streams forward to see where each one sticks."""
    draining = {rank for rank, sight in sights.items() if sight.drains_gpu}
    queues: dict[int, list[tuple[float, IssuedCall, MatchedCalls]]] = {}
    for rank, issues in enumerate(matching.issues):
        drains = rank in draining
        # Work on one stream does not hold up another.
        has_one_stream = len({issue.call.stream for issue in issues} - {None}) <= 1
        queue = []
        for issue in issues:
            call = issue.call
            found = call.on_stream and matching.find(rank, issue.position)
            # What a rank only gives may fit in a buffer, and so not hold up its stream.
            only_gives = call.family == SEND or call.root is not None
            if found and issue.waited_at is not None and has_one_stream and not only_gives:
                queue.append((float(issue.waited_at), *found))
            elif found and drains:
                queue.append((math.inf, *found))
        queues[rank] = sorted(queue, key=lambda entry: entry[0], reverse=True)

    def missing(meeting: MatchedCalls) -> tuple[int, ...]:
        behind = (
            part.rank
            for part in meeting.parts
            if queues[part.rank] and queues[part.rank][-1][0] < part.position
        )
        return (*meeting.absent, *behind)

    def can_end(meeting: MatchedCalls) -> bool:
        return not missing(meeting) and not _is_garbled(meeting, check_collectives)

    while ready := [queue for queue in queues.values() if queue and can_end(queue[-1][2])]:
        for queue in ready:
            queue.pop()
    return {
        rank: Wait(
            queue[-1][1].call,
            missing(queue[-1][2]),
            hopeless=True,
            host_is_free=rank not in draining,
        )
        for rank, queue in queues.items()
        if queue
    }
