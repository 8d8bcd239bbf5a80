"""Pairs calls as they are issued, and says which ranks each one needs, as on gloo."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import cast

from disttest._dry_run.schedules import Members
from disttest._trace.calls import Family, Group
from disttest._trace.matching import IssuedCall, MatchedCalls, find_disagreement

_ROOTED = (Family.BROADCAST, Family.GATHER, Family.SCATTER)


@dataclasses.dataclass(slots=True, eq=False)
class Slot:
    """The place of a collective in its group's order, or of a send or a receive in its mailbox."""

    matched: MatchedCalls
    index: int = 0
    is_full: bool = False
    """All its partners have been issued."""
    waiting: dict[int | None, list[int]] = dataclasses.field(default_factory=dict)
    """The ranks that wait in it, by the one whose call each needs next; under None if all."""
    partner: Slot | None = None
    """For a send or a receive."""
    will_be_dropped: bool = False
    has_finished: bool = False
    """It got through before its handle went."""
    has_other_buckets: bool = False


class GroupQueue:
    """The collectives of one group. The Nth of each member meet."""

    def __init__(self, group: Group, kept: int) -> None:
        self.recent: collections.deque[MatchedCalls] = collections.deque(maxlen=kept)
        self._members = cast(Members, group.members)
        self._issued = [0] * len(group.members)
        self._open: dict[int, Slot] = {}

    def issue(self, part: IssuedCall) -> Slot:
        member = self._members.index_of[part.rank]
        index = self._issued[member]
        self._issued[member] += 1
        if (slot := self._open.get(index)) is None:
            slot = self._open[index] = Slot(MatchedCalls([]), index)
        parts = slot.matched.parts
        parts.append(part)
        slot.has_other_buckets |= part.call.bucket_checksum != parts[0].call.bucket_checksum
        if len(parts) == len(self._members):
            del self._open[index]
            slot.is_full = True
            self.recent.append(_compared(slot.matched))
        return slot

    def needed(self, slot: Slot, part: IssuedCall) -> list[int] | None:
        """The ranks without whose calls this one cannot end. None stands for all members."""
        call = part.call
        if call.family not in _ROOTED or call.root is None or call.bucket_checksum is not None:
            return None
        if call.family == Family.BROADCAST:
            ranks = list(self._in_tree_with(part.rank, call.root))
        elif part.rank == call.root:
            return None
        else:
            ranks = [call.root]
        return [rank for rank in ranks if self._issued[self._members.index_of[rank]] <= slot.index]

    def unfinished(self) -> Iterator[MatchedCalls]:
        absent: tuple[int, ...] = ()
        for slot in self._open.values():  # Each lacks at least those that the last one did.
            if len(absent) + len(slot.matched.parts) < len(self._members):
                counts = zip(self._members, self._issued, strict=True)
                absent = tuple(rank for rank, count in counts if count <= slot.index)
            slot.matched.absent = absent
            yield _compared(slot.matched)

    def _in_tree_with(self, rank: int, root: int) -> Iterator[int]:
        """gloo broadcasts down a binomial tree. These are the rank's children and its ancestors."""
        members, size = self._members, len(self._members)
        first = members.index_of[root]
        node = (members.index_of[rank] - first) % size
        for bit in range(node.bit_length(), size.bit_length()):
            if (child := node + (1 << bit)) < size:
                yield members[(child + first) % size]
        while node:
            node -= 1 << (node.bit_length() - 1)
            yield members[(node + first) % size]


class Mailbox:
    """The sends to one rank on one group with one tag, and that rank's receives."""

    def __init__(self, recent: collections.deque[MatchedCalls]) -> None:
        self._recent = recent
        self._sends: dict[int | None, collections.deque[Slot]] = {}
        self._receives: dict[int | None, collections.deque[Slot]] = {}

    def __bool__(self) -> bool:
        return bool(self._sends or self._receives)

    @property
    def can_serve_any_source(self) -> bool:
        return None in self._receives and bool(self._sends)

    @property
    def has_choice(self) -> bool:
        return len(self._sends) > 1

    def issue(self, part: IssuedCall) -> Slot:
        """A receive from any source stays open, until `serve_any_source`."""
        slot, is_send = Slot(MatchedCalls([part])), part.call.family == Family.SEND
        sender = part.rank if is_send else part.call.peer
        own, others = (self._sends, self._receives) if is_send else (self._receives, self._sends)
        if sender not in others:
            own.setdefault(sender, collections.deque()).append(slot)
        elif is_send:
            self._pair(slot, _take(others, sender))
        else:
            self._pair(_take(others, sender), slot)
        return slot

    def serve_any_source(self) -> Slot:
        """Gives the first such receive the message that has waited longest, and returns it."""
        sender, receive = next(iter(self._sends)), _take(self._receives, None)
        receive.matched.parts[0].source = sender
        self._pair(_take(self._sends, sender), receive)
        return receive

    def unfinished(self) -> Iterator[MatchedCalls]:
        everyone: tuple[int, ...] = ()
        for slots in (*self._sends.values(), *self._receives.values()):
            for matched in (slot.matched for slot in slots):
                part, call = matched.parts[0], matched.call
                if call.peer is None and call.group and not everyone:
                    everyone = tuple(rank for rank in call.group.members if rank != part.rank)
                matched.absent = (everyone or (part.rank,)) if call.peer is None else (call.peer,)
                yield matched

    def _pair(self, send: Slot, receive: Slot) -> None:
        matched = MatchedCalls([*send.matched.parts, *receive.matched.parts])
        matched.disagreement = find_disagreement(matched.parts)
        send.matched = receive.matched = matched
        send.is_full = receive.is_full = True
        send.partner, receive.partner = receive, send
        self._recent.append(matched)


def _take(slots: dict[int | None, collections.deque[Slot]], sender: int | None) -> Slot:
    slot = slots[sender].popleft()
    if not slots[sender]:
        del slots[sender]
    return slot


def _compared(matched: MatchedCalls) -> MatchedCalls:
    matched.parts.sort(key=lambda part: part.rank)
    matched.disagreement = find_disagreement(matched.parts)
    return matched
