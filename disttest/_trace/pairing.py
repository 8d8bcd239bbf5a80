"""Pairs each call with those of its peers as it is issued. Like a backend, it goes by order."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator

from disttest._trace.calls import Family, Group
from disttest._trace.matching import IssuedCall, MatchedCalls, find_disagreement

_Address = tuple[Group | None, int | None, int]
"""The group, the receiver and the tag of a message."""
_Mailbox = dict[int | None, collections.deque[MatchedCalls]]
"""The unpaired calls at one address, by sender. Each queue has only sends or only receives."""


@dataclasses.dataclass(slots=True)
class _Collectives:
    """The collectives of one group. The Nth of each member meet."""

    issued: dict[int, int]
    """How many each member has made."""
    incomplete: dict[int, MatchedCalls] = dataclasses.field(default_factory=dict)


class Pairing:
    """The calls that still lack a partner. It holds no others."""

    def __init__(self) -> None:
        self._groups: dict[Group, _Collectives] = {}
        self._mailboxes: dict[_Address, _Mailbox] = {}

    def add(self, issued: IssuedCall) -> MatchedCalls:
        call, group = issued.call, issued.call.group
        if group is None:
            return MatchedCalls([issued])
        if call.point_to_point:
            return self._add_transfer(issued)
        if (queue := self._groups.get(group)) is None:
            queue = self._groups[group] = _Collectives(dict.fromkeys(group.members, 0))
        index = queue.issued[issued.rank]
        queue.issued[issued.rank] += 1
        if (matched := queue.incomplete.get(index)) is None:
            matched = queue.incomplete[index] = MatchedCalls([], index=index)
        matched.parts.append(issued)
        if len(matched.parts) == len(group.members):
            del queue.incomplete[index]
            matched.parts.sort(key=lambda part: part.rank)
            matched.disagreement = find_disagreement(matched.parts)
        return matched

    def remove(self, issued: IssuedCall, matched: MatchedCalls) -> None:
        """Undoes an `add`. No later call of the rank's in that queue may have a partner."""
        matched.parts.remove(issued)
        matched.disagreement = None
        if (group := issued.call.group) is None:
            return
        if not issued.call.point_to_point:
            queue = self._groups[group]
            queue.issued[issued.rank] -= 1
            queue.incomplete[matched.index] = matched
            if not matched.parts:
                del queue.incomplete[matched.index]
        elif matched.parts:
            self._waiting(issued).appendleft(matched)
        else:
            self._waiting(issued).remove(matched)
            self._tidy(issued)

    def any_source_receives(self) -> Iterator[tuple[IssuedCall, Iterator[MatchedCalls]]]:
        """At each address, the oldest one without a sender, and each sender's next message."""
        for mailbox in self._mailboxes.values():
            if None in mailbox:
                yield mailbox[None][0].parts[0], (queue[0] for queue in _sends(mailbox))

    def snapshot(self, paired: Iterable[MatchedCalls]) -> Iterator[MatchedCalls]:
        """Those of the given that are complete, and copies of all that are not."""
        unsure_from = {
            address: mailbox[None][0].parts[0].position
            for address, mailbox in self._mailboxes.items()
            if None in mailbox
        }
        overtaken = set()
        for matched in paired:
            call, last = matched.call, matched.parts[-1]
            if call.group is None:
                yield matched
            elif not call.point_to_point:
                if len(matched.parts) == len(call.group.members):
                    yield matched
            elif len(matched.parts) == 2:
                # A receive that does not know its sender may have taken this one's message.
                if is_open := last.position > unsure_from.get(_address(last), last.position):
                    overtaken.add(_address(last))
                is_guess = is_open or last.order_unknown
                yield (
                    MatchedCalls(matched.parts[:], (), None, True, is_open) if is_guess else matched
                )
        for queue in self._groups.values():
            yield from _incomplete_collectives(queue)
        for address, mailbox in self._mailboxes.items():
            yield from _unpaired_transfers(mailbox, unsure_from.get(address), address in overtaken)

    def _add_transfer(self, issued: IssuedCall) -> MatchedCalls:
        waiting = self._waiting(issued)
        if not waiting or waiting[0].call.family == issued.call.family:
            waiting.append(matched := MatchedCalls([issued]))
            return matched
        matched = waiting.popleft()
        matched.parts.insert(issued.call.family == Family.RECV, issued)
        matched.disagreement = find_disagreement(matched.parts)
        self._tidy(issued)
        return matched

    def _waiting(self, issued: IssuedCall) -> collections.deque[MatchedCalls]:
        mailbox = self._mailboxes.setdefault(_address(issued), {})
        return mailbox.setdefault(_sender(issued), collections.deque())

    def _tidy(self, issued: IssuedCall) -> None:
        mailbox = self._mailboxes[address := _address(issued)]
        if not mailbox[_sender(issued)]:
            del mailbox[_sender(issued)]
        if not mailbox:
            del self._mailboxes[address]


def queue_of(issued: IssuedCall) -> object:
    """A key that is equal for those calls of one rank whose order decides their partners."""
    call = issued.call
    return (call.family, _address(issued), _sender(issued)) if call.point_to_point else call.group


def _address(issued: IssuedCall) -> _Address:
    call = issued.call
    receiver = call.peer if call.family == Family.SEND else issued.rank
    return call.group, receiver, 0 if call.rules.is_ordered else call.tag


def _sender(issued: IssuedCall) -> int | None:
    if issued.call.family == Family.SEND:
        return issued.rank
    return issued.source if issued.call.peer is None else issued.call.peer


def _sends(mailbox: _Mailbox) -> Iterator[collections.deque[MatchedCalls]]:
    return (queue for queue in mailbox.values() if queue[0].call.family == Family.SEND)


def _incomplete_collectives(queue: _Collectives) -> Iterator[MatchedCalls]:
    absent: tuple[int, ...] = ()
    for index, matched in sorted(queue.incomplete.items()):
        # Each lacks at least those that the last one did, and often no more.
        if len(absent) + len(matched.parts) < len(queue.issued):
            absent = tuple(rank for rank, count in queue.issued.items() if count <= index)
        parts = sorted(matched.parts, key=lambda part: part.rank)
        yield MatchedCalls(parts, absent, find_disagreement(parts), index=index)


def _unpaired_transfers(
    mailbox: _Mailbox, unsure_from: int | None, is_overtaken: bool
) -> Iterator[MatchedCalls]:
    """A receive from any source is paired for now with a message that it could take."""
    sends = [collections.deque(each.parts[0] for each in queue) for queue in _sends(mailbox)]
    receives = [
        each.parts[0]
        for queue in mailbox.values()
        if queue[0].call.family == Family.RECV
        for each in queue
    ]
    everyone: tuple[int, ...] = ()
    for receive in receives:
        sender, group = _sender(receive), receive.call.group
        is_open = unsure_from is not None and receive.position >= unsure_from
        if sender is None and (candidates := [queue for queue in sends if queue]):
            is_forced = len(candidates) == len(receives) == 1 and not is_overtaken
            parts = [candidates[0].popleft(), receive]
            disagreement = find_disagreement(parts) if is_forced else None
            yield MatchedCalls(parts, (), disagreement, not is_forced, is_open)
            continue
        if sender is None and group and not everyone:
            everyone = tuple(rank for rank in group.members if rank != receive.rank)
        absent = (everyone or (receive.rank,)) if sender is None else (sender,)
        yield MatchedCalls([receive], absent, None, is_open or receive.order_unknown, is_open)
    for send in (send for queue in sends for send in queue):
        yield MatchedCalls([send], (send.call.peer or 0,), None, unsure_from is not None)
