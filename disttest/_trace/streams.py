"""The replay of calls in NCCL's order.

NCCL's calls return before they run. Each becomes a kernel, which starts when the kernels before it
on its communicator have ended, and ends when its partners have started.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from disttest import _backends
from disttest._trace.calls import Communicator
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
    queued_behind: Launch | None = None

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
        queues: dict[object, list[Launch]] = collections.defaultdict(list)
        for launch in launches:
            communicator = launch.first.call.communicator
            # The kernels of two groups need not be able to run side by side.
            is_shared = self._is_worst_case and communicator.peer is None
            queue = queues[None if is_shared else communicator]
            launch.queued_behind = queue[-1] if queue else None
            queue.append(launch)
        return list(queues.values())

    def _host(self, launches: list[Launch]) -> Task:
        for launch in launches:
            launch.is_called, self._host_at[launch.first.rank] = True, launch
            self.wake(launch)
            while other := self._connecting_with(launch):
                yield other
            launch.has_returned = True
            self.wake(launch)

    def _device(self, queue: list[Launch]) -> Task:
        for launch in queue:
            while other := self._on_stream_before(launch) if launch.has_returned else launch:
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

    def _on_stream_before(self, launch: Launch) -> Launch | None:
        """An unfinished kernel for which the rank's stream waited before this call."""
        waits = self._stream_waits[launch.first.rank]
        while waits and waits[0][1].has_ended:
            waits.popleft()
        return waits[0][1] if waits and waits[0][0] < launch.first.position else None

    def _connecting_with(self, launch: Launch) -> Launch | None:
        """A call that makes a communicator returns only when each member has made such a call."""
        firsts = self._others_first(launch.first) if launch.first.connects else ()
        late = (each for _, each in firsts if each and each.first.connects and not each.is_called)
        return next(late, None)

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
        if not launch.is_called:
            return None, self._host_at[launch.first.rank]
        if other := self._connecting_with(launch):
            return Dependency(launch.first, other.first, is_connecting=True), other
        if unmet := launch.has_started and self._first_unmet(launch):
            awaited = next(self._behind(unmet[1]))
            return Dependency(unmet[0], awaited, is_connecting=False), self._launch_of[awaited]
        earlier = self._on_stream_before(launch) or launch.queued_behind
        assert earlier is not None
        return None, earlier


def _stream_waits(launches: list[Launch]) -> collections.deque[tuple[int, Launch]]:
    """The position of each wait of a rank's stream, with the kernel that it is for."""
    # It is not known which stream waited, and work on one does not hold up another.
    has_one_stream = len({each.first.call.stream for each in launches}) <= 1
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
