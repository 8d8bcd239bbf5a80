"""Plays the ranks' schedules forward, until each has ended or waits for good."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from disttest._dry_run.messages import Mark
from disttest._dry_run.queues import GroupQueue, Mailbox, Slot
from disttest._dry_run.schedules import Schedule, Schedules
from disttest._trace.calls import Call, Family
from disttest._trace.history import RECENT_CALLS
from disttest._trace.matching import IssuedCall, MatchedCalls

# A rank that never waits would otherwise get far ahead, and all its calls would stay open.
_ENTRIES_A_TURN = 64
# About so many calls that have met their partners are kept for the report, over all ranks.
_CALLS_KEPT = 16_384
_LEAST_KEPT = 3
_MOST_ODDITIES = 64


class Stop(NamedTuple):
    """A wait that does not end."""

    part: IssuedCall
    slot: Slot
    is_loose: bool


@dataclasses.dataclass(slots=True, eq=False)
class Player:
    """One rank, as far as it has been played."""

    rank: int
    schedule: Schedule
    end: int
    position: int = 0
    calls_made: int = 0
    stop: Stop | None = None
    followed: dict[int, tuple[IssuedCall, Slot]] = dataclasses.field(default_factory=dict)


class Play:
    """One order in which the calls could come. Only receives from any source allow others."""

    def __init__(self, schedules: Schedules, ends: Sequence[int | None]) -> None:
        """`ends` has, for a rank whose later calls do not count, the position of the first."""
        self.players = [
            Player(rank, each, len(each.program.entries) if end is None else end)
            for rank, (each, end) in enumerate(zip(schedules.by_rank, ends, strict=True))
        ]
        self.chosen: IssuedCall | None = None
        """The first receive from any source that could have been given another message."""
        self._schedules = schedules
        self._kept = min(RECENT_CALLS, max(_LEAST_KEPT, _CALLS_KEPT // len(ends)))
        self._groups: dict[int, GroupQueue] = {}
        self._mailboxes: dict[tuple[int, int | None, int], Mailbox] = {}
        self._transfers: dict[int | None, collections.deque[MatchedCalls]] = {}
        self._odd: dict[int, dict[object, MatchedCalls]] = collections.defaultdict(dict)
        self._ready = collections.deque(self.players)
        self._open_to_any: dict[Mailbox, None] = {}
        self._about_to_be_dropped: list[Slot] = []

    def run(self, check: Callable[[], None]) -> None:
        """Calls `check` now and then, which may raise."""
        while self._ready or self._serve_any_source() or self._let_transfers_finish():
            check()
            for _ in range(len(self._ready)):
                self._take_turn(self._ready.popleft())

    def matches(self) -> list[MatchedCalls]:
        """The unfinished, the odd and the recent."""
        found = [each for odd in self._odd.values() for each in odd.values()]
        for queue in self._groups.values():
            found += [*queue.recent, *queue.unfinished()]
        found += [each for recent in self._transfers.values() for each in recent]
        found += [each for mailbox in self._mailboxes.values() for each in mailbox.unfinished()]
        found += [player.stop.slot.matched for player in self.players if player.stop]
        return list(dict.fromkeys(found))

    def needed_by(self, stop: Stop) -> Sequence[int]:
        """The ranks whose calls could end the wait. `matches` must have been called."""
        call = stop.part.call
        if stop.slot.is_full or call.point_to_point:
            return stop.slot.matched.absent
        return self._groups[id(call.group)].needed(stop.slot, stop.part) or stop.slot.matched.absent

    def _take_turn(self, player: Player) -> None:
        entries, player.stop = player.schedule.program.entries, None
        last = min(player.end, player.position + _ENTRIES_A_TURN)
        while player.position < last:
            mark, *values = entries[player.position]
            if mark == Mark.CALL:
                self._issue(player, *values)
            elif mark == Mark.DROP and values[0] in player.followed:
                part, slot = player.followed.pop(values[0])
                part.dropped = not slot.has_finished
            elif mark in (Mark.WAIT, Mark.LOOSE_WAIT) and values[0] in player.followed:
                if self._must_wait(player.rank, *player.followed[values[0]]):
                    player.stop = Stop(*player.followed[values[0]], mark == Mark.LOOSE_WAIT)
                    return
                del player.followed[values[0]]
            player.position += 1
        if player.position < player.end:
            self._ready.append(player)

    def _issue(self, player: Player, template: int, group_index: int, peer: int) -> None:
        program, groups, peers, *_ = player.schedule
        group = groups[group_index]
        call = self._schedules.call(program.templates[template], group, peers[peer])
        player.calls_made += 1
        part = IssuedCall(player.rank, player.position, call, player.calls_made)
        if call.point_to_point:
            slot = self._post(part)
            slot.will_be_dropped = player.position in program.dropped
        else:
            if id(group) not in self._groups:
                self._groups[id(group)] = GroupQueue(group, self._kept)
            slot = self._groups[id(group)].issue(part)
        if player.position in program.followed:
            player.followed[player.position] = (part, slot)
        if slot.is_full:
            self._complete(slot)
        elif player.rank in slot.waiting:
            self._wake(slot.waiting.pop(player.rank))

    def _post(self, part: IssuedCall) -> Slot:
        key = _address(part.call, part.rank)
        if (mailbox := self._mailboxes.get(key)) is None:
            if key[1] not in self._transfers:
                self._transfers[key[1]] = collections.deque(maxlen=self._kept)
            mailbox = self._mailboxes[key] = Mailbox(self._transfers[key[1]])
        slot = mailbox.issue(part)
        if mailbox.can_serve_any_source:
            self._open_to_any[mailbox] = None
        elif not mailbox:
            del self._mailboxes[key]
        return slot

    def _complete(self, slot: Slot) -> None:
        matched = slot.matched
        if (kind := matched.oddity) and len(self._odd[kind]) < _MOST_ODDITIES:
            lines = frozenset((part.call.chain, part.call.shapes) for part in _distinct(matched))
            self._odd[kind].setdefault((matched.disagreement, lines), matched)
        for each in filter(None, (slot, slot.partner)):
            while each.waiting:
                self._wake(each.waiting.popitem()[1])

    def _must_wait(self, rank: int, part: IssuedCall, slot: Slot) -> bool:
        needed = None
        if slot.matched.disagreement or slot.has_other_buckets:
            return True
        if (partner := slot.partner) and partner.will_be_dropped and not partner.has_finished:
            self._about_to_be_dropped.append(partner)
        elif slot.is_full:
            return False
        elif not part.call.point_to_point:
            needed = self._groups[id(part.call.group)].needed(slot, part)
            if needed == []:
                return False
        slot.waiting.setdefault(needed[0] if needed else None, []).append(rank)
        return True

    def _wake(self, ranks: list[int]) -> None:
        self._ready.extend(self.players[rank] for rank in ranks)

    def _serve_any_source(self) -> bool:
        """Only once nothing else moves, when all the messages that could come first have."""
        for mailbox in list(self._open_to_any):
            while mailbox.can_serve_any_source:
                had_choice, receive = mailbox.has_choice, mailbox.serve_any_source()
                if had_choice and self.chosen is None:
                    self.chosen = receive.matched.parts[-1]
                self._complete(receive)
        self._open_to_any.clear()
        return bool(self._ready)

    def _let_transfers_finish(self) -> bool:
        """A handle that cannot go before its partner's wait has ended does not cancel anything."""
        while self._about_to_be_dropped:
            slot = self._about_to_be_dropped.pop()
            if not any(part.dropped for part in slot.matched.parts):
                slot.has_finished = True
                self._complete(slot)
        return bool(self._ready)


def _address(call: Call, rank: int) -> tuple[int, int | None, int]:
    """The group, the receiver and the tag."""
    return id(call.group), call.peer if call.family == Family.SEND else rank, call.tag


def _distinct(matched: MatchedCalls) -> Iterator[IssuedCall]:
    yield from {id(part.call): part for part in matched.parts}.values()
