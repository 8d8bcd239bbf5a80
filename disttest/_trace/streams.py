"""Plays the ranks' calls forward as NCCL would run them, to see where they stick.

NCCL's calls return before they run. Each becomes a kernel, which starts when the kernels before it
on its communicator have ended, and ends when its partners have started. A strict play assumes the
worst that NCCL allows itself. A lenient one sticks only where every NCCL must.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from disttest._trace.calls import NCCL_SIM, Communicator, Family
from disttest._trace.matching import IssuedCall, MatchedCalls, Matching

_FROM_THE_ROOT = (Family.BROADCAST, Family.SCATTER)


@dataclasses.dataclass(eq=False, slots=True)
class _Moment:
    """Something that happens once all the moments that it needs have."""

    launch: Launch | None = None
    needs: list[_Moment] = dataclasses.field(default_factory=list)
    meeting: MatchedCalls | None = None
    is_impossible: bool = False
    has_come: bool = False


class Launch:
    """One kernel of one rank: a call, or a batch of them."""

    def __init__(self, first: IssuedCall) -> None:
        self.first = first
        self.parts: list[tuple[IssuedCall, MatchedCalls]] = []
        self.called, self.returned, self.started, self.ended = (_Moment(self) for _ in range(4))

    @property
    def waited_at(self) -> int | None:
        waits = (issued.waited_at for issued, _ in self.parts)
        return min((each for each in waits if each is not None), default=None)


class Hold(NamedTuple):
    """One link of a knot: a call that cannot end before another rank gets to one of its own."""

    waiting: IssuedCall
    awaited: IssuedCall
    is_connecting: bool


class Knot(NamedTuple):
    """Calls that wait for each other. What each awaits is queued behind the next one's waiting."""

    holds: list[Hold]
    matches: set[MatchedCalls]


class Play:
    """The outcome of playing one backend's calls forward."""

    def __init__(
        self,
        matching: Matching,
        backend: str,
        is_strict: bool,
        can_meet: Callable[[MatchedCalls], bool],
    ) -> None:
        self._is_strict = is_strict
        self._moments: list[_Moment] = []
        self._launch_of: dict[IssuedCall, Launch] = {}
        self.launches = [self._launches(matching, calls, backend) for calls in matching.calls]
        """By rank."""
        self._firsts: dict[tuple[int, Communicator], Launch] = {}
        for launches in self.launches:
            self._order(launches)
        meetings: dict[tuple[MatchedCalls, int], _Moment] = {}
        for launch in itertools.chain.from_iterable(self.launches):
            self._connect(launch)
            for issued, matched in launch.parts:
                needed = self._needed(issued, matched)
                if (key := (matched, len(needed))) not in meetings:
                    needs = [self._launch_of[part].started for part in needed]
                    meetings[key] = _Moment(None, needs, matched, not can_meet(matched))
                launch.ended.needs.append(meetings[key])
        self._moments += meetings.values()
        self._run()

    def unmet(self, launch: Launch) -> tuple[IssuedCall, tuple[int, ...]]:
        """The first call of the launch that does not end, and the ranks that do not get to it."""
        meetings = zip(launch.parts, launch.ended.needs[1:], strict=True)
        issued, matched = next(
            (part for part, met in meetings if not met.has_come), launch.parts[0]
        )
        others = (part for part in matched.parts if part is not issued)
        behind = (part.rank for part in others if not self._launch_of[part].started.has_come)
        return issued, (*matched.absent, *behind)

    def strangers(self, issued: IssuedCall) -> tuple[int, ...]:
        """The members of a call's communicator that have made no call on it."""
        return tuple(rank for rank, first in self._others_first(issued) if first is None)

    def knot(self) -> Knot | None:
        """For a play in which all calls can meet."""
        moment = next((each for each in self._moments if not each.has_come), None)
        path: dict[_Moment, int] = {}
        while moment is not None and moment not in path:
            path[moment] = len(path)
            moment = next(each for each in moment.needs if not each.has_come)
        if moment is None:
            return None
        cycle = list(path)[path[moment] :]
        holds = list(_holds(cycle))
        lowest = min(range(len(holds)), key=lambda at: holds[at].waiting.rank)
        matches = {matched for each in cycle if each.launch for _, matched in each.launch.parts}
        return Knot(holds[lowest:] + holds[:lowest], matches)

    def _launches(
        self, matching: Matching, calls: Sequence[IssuedCall], backend: str
    ) -> list[Launch]:
        launches: list[Launch] = []
        for issued in calls:
            group = issued.call.group
            found = (
                group and group.backend == backend and matching.find(issued.rank, issued.position)
            )
            if not found:
                continue
            if not launches or issued.batch is None or issued.batch != launches[-1].first.batch:
                launches.append(Launch(issued))
            launches[-1].parts.append(found)
            self._launch_of[issued] = launches[-1]
        return launches

    def _order(self, launches: list[Launch]) -> None:
        """Adds what one rank's kernels need of each other."""
        # It is not known which stream waited, and work on one does not hold up another.
        has_one_stream = len({each.first.call.stream for each in launches}) <= 1
        waited = [(at, each) for each in launches if (at := each.waited_at) is not None]
        waits = collections.deque(
            sorted(waited, key=lambda wait: wait[0]) if has_one_stream else ()
        )
        host, stream = _Moment(has_come=True), _Moment(has_come=True)
        last_in_queue: dict[object, Launch] = {}
        for launch in launches:
            first, communicator = launch.first, launch.first.call.communicator
            while waits and waits[0][0] < first.position:
                stream = _Moment(None, [stream, waits.popleft()[1].ended])
                self._moments.append(stream)
            # The kernels of two groups need not be able to run side by side.
            queue = None if self._is_strict and communicator.peer is None else communicator
            launch.called.needs.append(host)
            launch.returned.needs.append(launch.called)
            launch.started.needs += (launch.returned, stream)
            if queue in last_in_queue:
                launch.started.needs.append(last_in_queue[queue].ended)
            launch.ended.needs.append(launch.started)
            self._moments += (launch.called, launch.returned, launch.started, launch.ended)
            self._firsts.setdefault((first.rank, communicator), launch)
            host, last_in_queue[queue] = launch.returned, launch

    def _connect(self, launch: Launch) -> None:
        """The call that makes a communicator returns only when each member has made one."""
        if launch.first.connects:
            firsts = (first for _, first in self._others_first(launch.first))
            launch.returned.needs += (
                each.called for each in firsts if each and each.first.connects
            )

    def _others_first(self, issued: IssuedCall) -> Iterator[tuple[int, Launch | None]]:
        group, peer = issued.call.communicator
        theirs = Communicator(group, None if peer is None else issued.rank)
        for rank in group.members if group and peer is None else (peer or 0,):
            if rank != issued.rank:
                yield rank, self._firsts.get((rank, theirs))

    def _needed(self, issued: IssuedCall, matched: MatchedCalls) -> Sequence[IssuedCall]:
        """What a rank only gives may fit in a buffer, and so not hold up its stream."""
        call = issued.call
        if self._is_strict or (call.root is None and call.family != Family.SEND):
            return matched.parts
        if call.family in _FROM_THE_ROOT:
            return [part for part in matched.parts if part.rank == call.root]
        return matched.parts if issued.rank == call.root else ()

    def _run(self) -> None:
        lacking = {each: sum(not need.has_come for need in each.needs) for each in self._moments}
        needed_by = collections.defaultdict(list)
        for moment in self._moments:
            for need in moment.needs:
                needed_by[need].append(moment)
        ready = [moment for moment, count in lacking.items() if not count]
        while ready:
            if not (moment := ready.pop()).is_impossible:
                moment.has_come = True
                for later in needed_by[moment]:
                    lacking[later] -= 1
                    if not lacking[later]:
                        ready.append(later)


def play_simulated(matching: Matching) -> Play:
    """gloo itself hangs on a call that lacks a partner, so those are taken to end here."""
    return Play(matching, NCCL_SIM, is_strict=True, can_meet=lambda _: True)


def find_knot(matching: Matching) -> Knot | None:
    return play_simulated(matching).knot() if NCCL_SIM in matching.backends else None


def _holds(cycle: list[_Moment]) -> Iterator[Hold]:
    for before, moment, after in zip(
        [cycle[-1], *cycle], cycle, [*cycle[1:], cycle[0]], strict=False
    ):
        if moment.meeting and before.launch and after.launch:
            waiting, awaited = (
                next(issued for issued, matched in launch.parts if matched is moment.meeting)
                for launch in (before.launch, after.launch)
            )
            yield Hold(waiting, awaited, is_connecting=False)
        elif (
            (own := moment.launch)
            and (other := after.launch)
            and own.first.rank != other.first.rank
        ):
            yield Hold(own.first, other.first, is_connecting=True)
