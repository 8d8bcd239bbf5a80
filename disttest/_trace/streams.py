"""The replay of calls in NCCL's order.

NCCL's calls return before they run. Each becomes a kernel, which starts when the kernels before it
on its communicator have ended, and ends when its partners have started. Only a call that has to
connect ranks, or to split a communicator, holds up the host.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from disttest import _backends
from disttest._trace.calls import Communicator, Family
from disttest._trace.matching import IssuedCall, MatchedCalls, Matching
from disttest._trace.replay import Replay, Task


@dataclasses.dataclass(eq=False, slots=True)
class Launch:
    """One kernel of one rank: a call, or a batch of them."""

    first: IssuedCall
    parts: list[tuple[IssuedCall, MatchedCalls]] = dataclasses.field(default_factory=list)
    is_called: bool = False
    has_returned: bool = False
    has_started: bool = False
    has_ended: bool = False
    queued_behind: list[Launch] = dataclasses.field(default_factory=list)

    @property
    def is_kernel(self) -> bool:
        """Or else it makes a group, on the host alone."""
        return self.first.call.family != Family.NEW_GROUP

    @property
    def waited_at(self) -> int | None:
        waits = (issued.waited_at for issued, _ in self.parts)
        return min((each for each in waits if each is not None), default=None)


class Dependency(NamedTuple):
    """A call that cannot end before another rank gets to one of its own."""

    waiting: IssuedCall
    awaited: IssuedCall
    is_connecting: bool


class Cycle(NamedTuple):
    """Calls that wait for each other. What each awaits is queued behind the next one's waiting."""

    dependencies: list[Dependency]
    matches: set[MatchedCalls]


class StreamReplay(Replay):
    """The finished replay of one backend's calls."""

    def __init__(
        self,
        matching: Matching,
        backend: _backends.Backend,
        is_worst_case: bool,
        can_meet: Callable[[MatchedCalls], bool],
    ) -> None:
        super().__init__(is_worst_case)
        self._can_meet = can_meet
        self._launch_of: dict[IssuedCall, Launch] = {}
        self._firsts: dict[tuple[int, Communicator], Launch] = {}
        self.launches = [self._launches(matching, calls, backend) for calls in matching.calls]
        """By rank."""
        self._stream_waits = list(map(_stream_waits, self.launches))
        self._host_at: dict[int, Launch] = {}
        for launches in self.launches:
            self.spawn(self._host(launches))
            for queue in self._queues(launches):
                self.spawn(self._device(queue))
        self.run()

    def unmet(self, launch: Launch) -> tuple[IssuedCall, tuple[int, ...]]:
        """The first call of the launch that does not end, and the ranks that do not get to it."""
        issued, matched = self._first_unmet(launch) or launch.parts[0]
        behind = (part.rank for part in self._behind(matched) if part is not issued)
        return issued, (*matched.absent, *behind)

    def unconnected(self, issued: IssuedCall) -> tuple[int, ...]:
        """The ranks without which a call cannot return, if it has to connect to them."""
        call, launch = issued.call, self._launch_of[issued]
        if not (call.point_to_point and call.variant.is_eager) and (late := self.strangers(issued)):
            return late
        earlier = itertools.takewhile(lambda each: each is not launch, self.launches[issued.rank])
        used = {_direction(part) for each in earlier for part, _ in each.parts}
        new = (matched for part, matched in launch.parts if _direction(part) not in used)
        return tuple(rank for each in new if each.call.point_to_point for rank in each.absent)

    def strangers(self, issued: IssuedCall) -> tuple[int, ...]:
        """The members of a call's communicator that have made no call on it."""
        return tuple(rank for rank, first in self._others_first(issued) if first is None)

    def cycle(self) -> Cycle | None:
        """The calls that wait for each other, in a replay in which all can meet."""
        launch = next((each for own in self.launches for each in own if not each.has_ended), None)
        if launch is None:
            return None
        path: dict[Launch, Dependency | None] = {}
        while launch not in path:
            path[launch], launch = self._held_up_by(launch)
        launches = list(path)[list(path).index(launch) :]
        links = [link for each in launches if (link := path[each])]
        lowest = min(range(len(links)), key=lambda at: links[at].waiting.rank)
        matches = {matched for each in launches for _, matched in each.parts}
        return Cycle(links[lowest:] + links[:lowest], matches)

    def _launches(
        self, matching: Matching, calls: Sequence[IssuedCall], backend: _backends.Backend
    ) -> list[Launch]:
        launches: list[Launch] = []
        for issued in calls:
            if issued.call.rules is backend and (
                part := matching.find(issued.rank, issued.position)
            ):
                if not launches or issued.batch is None or issued.batch != launches[-1].first.batch:
                    launches.append(Launch(issued))
                    self._firsts.setdefault((issued.rank, issued.call.communicator), launches[-1])
                launches[-1].parts.append(part)
                self._launch_of[issued] = launches[-1]
        return launches

    def _queues(self, launches: list[Launch]) -> list[list[Launch]]:
        queues: dict[Communicator, list[Launch]] = collections.defaultdict(list)
        collectives: list[Launch] = []
        for launch in (each for each in launches if each.is_kernel):
            queue = queues[launch.first.call.communicator]
            launch.queued_behind = queue[-1:]
            queue.append(launch)
            # The collectives of two groups need not be able to run side by side. Transfers do, and
            # torch's pipelines can give each direction a group for that (pipeline_per_edge_p2p).
            if self._is_worst_case and not launch.first.call.point_to_point:
                launch.queued_behind += collectives[-1:]
                collectives.append(launch)
        return list(queues.values())

    def _host(self, launches: list[Launch]) -> Task:
        for launch in launches:
            self._host_at[launch.first.rank] = launch
            # The host may read any result that its stream has waited for, as `.item()` does.
            while other := self._is_worst_case and self._awaited_before(launch):
                yield other
            launch.is_called = True
            self.wake(launch)
            while link := self._connecting(launch):
                yield self._launch_of[link.awaited]
            launch.has_returned, launch.has_ended = True, not launch.is_kernel
            self.wake(launch)

    def _device(self, queue: list[Launch]) -> Task:
        for launch in queue:
            while other := self._ahead_of(launch) if launch.has_returned else launch:
                yield other
            launch.has_started = True
            for part in launch.parts:
                self.start(*part)
            while unmet := self._first_unmet(launch):
                yield self.blocker(*unmet) or unmet[1]
            launch.has_ended = True
            self.wake(launch)

    def _first_unmet(self, launch: Launch) -> tuple[IssuedCall, MatchedCalls] | None:
        unmet = (
            (issued, matched)
            for issued, matched in launch.parts
            if not self._can_meet(matched) or self.blocker(issued, matched)
        )
        return next(unmet, None)

    def _ahead_of(self, launch: Launch) -> Launch | None:
        """An unfinished kernel that this one cannot overtake."""
        queued = (each for each in launch.queued_behind if not each.has_ended)
        return self._awaited_before(launch) or next(queued, None)

    def _awaited_before(self, launch: Launch) -> Launch | None:
        """An unfinished kernel for which the rank's stream waited before this call."""
        waits = self._stream_waits[launch.first.rank]
        while waits and waits[0][1].has_ended:
            waits.popleft()
        return waits[0][1] if waits and waits[0][0] < launch.first.position else None

    def _connecting(self, launch: Launch) -> Dependency | None:
        """What keeps the host in a call: another rank has not come to its side of a connection."""
        if launch.first.makes_communicator:
            for _, other in self._others_first(launch.first):
                if other and other.first.makes_communicator and not other.is_called:
                    return Dependency(launch.first, other.first, is_connecting=True)
        for issued, matched in launch.parts:
            for part in matched.parts if _connects(issued) else ():
                if _connects(part) and not self._launch_of[part].is_called:
                    return Dependency(issued, part, is_connecting=True)
        return None

    def _others_first(self, issued: IssuedCall) -> Iterator[tuple[int, Launch | None]]:
        group, peer = issued.call.communicator
        theirs = Communicator(group, None if peer is None else issued.rank)
        for rank in group.members if group and peer is None else (peer or 0,):
            if rank != issued.rank:
                yield rank, self._firsts.get((rank, theirs))

    def _behind(self, matched: MatchedCalls) -> Iterator[IssuedCall]:
        return (part for part in matched.parts if not self._launch_of[part].has_started)

    def _held_up_by(self, launch: Launch) -> tuple[Dependency | None, Launch]:
        """The kernel that an unfinished one needs next, with the link if it is another rank's."""
        if not launch.is_called and (at := self._host_at[launch.first.rank]) is not launch:
            return None, at
        if link := launch.is_called and self._connecting(launch):
            return link, self._launch_of[link.awaited]
        if unmet := launch.has_started and self._first_unmet(launch):
            awaited = next(self._behind(unmet[1]))
            return Dependency(unmet[0], awaited, is_connecting=False), self._launch_of[awaited]
        earlier = self._ahead_of(launch)
        assert earlier is not None
        return None, earlier


def _connects(issued: IssuedCall) -> bool:
    return issued.connects or issued.call.is_split


def _direction(issued: IssuedCall) -> object:
    return issued.call.communicator, issued.call.family, issued.call.peer


def _stream_waits(launches: list[Launch]) -> collections.deque[tuple[int, Launch]]:
    """The position of each wait of a rank's stream, with the kernel that it is for."""
    # It is not known which stream waited, and work on one does not hold up another.
    has_one_stream = len({each.first.call.stream for each in launches if each.is_kernel}) <= 1
    waits = [
        (at, each) for each in launches if has_one_stream and (at := each.waited_at) is not None
    ]
    return collections.deque(sorted(waits, key=lambda wait: wait[0]))


def replay_simulated(matching: Matching) -> StreamReplay:
    """The worst case for nccl_sim. gloo itself hangs on a call without a partner, so those end."""
    return StreamReplay(matching, _backends.NCCL_SIM, is_worst_case=True, can_meet=lambda _: True)


def find_cycle(matching: Matching) -> Cycle | None:
    is_simulated = _backends.NCCL_SIM.name in matching.backends
    return replay_simulated(matching).cycle() if is_simulated else None
