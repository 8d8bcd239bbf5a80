"""The replay of recorded calls, which shows how far each rank could get under a backend's rules."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator

from disttest._backends import Peers
from disttest._trace.calls import Family
from disttest._trace.matching import IssuedCall, MatchedCalls

Task = Iterator[Hashable]
"""What a host or one of its queues does. It yields what it sleeps on, or None to let others run."""


class Replay:
    """A scheduler of tasks, and the rule for when a call that they have started can end."""

    def __init__(self, is_worst_case: bool = False) -> None:
        """In the worst case no message fits in a buffer, so each call needs all its ranks."""
        self._is_worst_case = is_worst_case
        self._ready: collections.deque[Task] = collections.deque()
        self._sleeping: dict[Hashable, list[Task]] = {}
        self._not_started: dict[MatchedCalls, set[object]] = {}

    def spawn(self, task: Task) -> None:
        self._ready.append(task)

    def run(self, between_rounds: Callable[[], None] = lambda: None) -> None:
        """Returns when every task has ended or sleeps."""
        while self._ready:
            between_rounds()
            for _ in range(len(self._ready)):
                task = self._ready.popleft()
                if (key := next(task, StopIteration)) is None:
                    self._ready.append(task)
                elif key is not StopIteration:
                    self._sleeping.setdefault(key, []).append(task)

    def wake(self, key: Hashable) -> None:
        self._ready.extend(self._sleeping.pop(key, ()))

    def start(self, issued: IssuedCall, matched: MatchedCalls) -> None:
        if matched not in self._not_started:
            self._not_started[matched] = set(self._parties(matched))
        self._not_started[matched].discard(_party(issued))
        self.wake((matched, issued.rank))
        if not self._not_started[matched]:
            self.release(matched)

    def release(self, matched: MatchedCalls) -> None:
        """Takes all its ranks to have started it."""
        self._not_started.pop(matched, None)
        self.wake(matched)

    def blocker(self, issued: IssuedCall, matched: MatchedCalls) -> Hashable:
        """What to sleep on until a call that has started may be able to end. None if it can."""
        if matched not in self._not_started:
            return None
        needed = self.needed_by(issued, matched)
        return matched if needed is None else (matched, needed[0]) if needed else None

    def needed_by(self, issued: IssuedCall, matched: MatchedCalls) -> list[int] | None:
        """The ranks that a call still needs. None stands for all that have not started it."""
        if (ranks := None if self._is_worst_case else ranks_needed(issued)) is None:
            return None
        return [rank for rank in ranks if rank in self._not_started.get(matched, ())]

    def _parties(self, matched: MatchedCalls) -> Iterable[object]:
        """Those that must start it, where all its calls are known in advance."""
        return map(_party, matched.parts)


def ranks_needed(issued: IssuedCall) -> Iterable[int] | None:
    """Those that must start a call before it can end on this rank. None stands for all."""
    call = issued.call
    rule = call.rules.waits_for.get(call.family)
    peers = rule[issued.rank != call.root] if rule else Peers.ALL
    if peers is Peers.NONE:
        return ()
    if peers is Peers.ALL or call.root is None or call.group is None:
        return None
    is_tree = peers is Peers.TREE
    return _in_tree(call.group.members, issued.rank, call.root) if is_tree else (call.root,)


def _party(issued: IssuedCall) -> int | Family:
    """The rank, or the side of a transfer, since a rank may send to itself."""
    return issued.call.family if issued.call.point_to_point else issued.rank


def _in_tree(members: tuple[int, ...], rank: int, root: int) -> Iterator[int]:
    """A rank's children and its ancestors, in the binomial tree of a broadcast."""
    size, first = len(members), members.index(root)
    node = (members.index(rank) - first) % size
    for bit in range(node.bit_length(), size.bit_length()):
        if (child := node + (1 << bit)) < size:
            yield members[(child + first) % size]
    while node:
        node -= 1 << (node.bit_length() - 1)
        yield members[(node + first) % size]
