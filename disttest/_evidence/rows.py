"""The table of where the ranks were: one row for each set of ranks that did the same."""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Mapping, Sequence

from disttest._evidence import stacks
from disttest._evidence.branches import conditions_around
from disttest._evidence.records import RankRecord
from disttest._evidence.waits import Wait
from disttest._frozen import frozen
from disttest._platform import frames
from disttest._protocol.events import Activity
from disttest._trace.calls import Call, Chain, Site
from disttest._trace.matching import IssuedCall, MatchedCalls

# With more rows than this, those that differ only in their groups are folded too.
_MOST_BY_GROUP = 8


class Status(enum.Enum):
    """What the ranks of a row were found to do. The value is the words for reports."""

    WAITING = "waiting"
    CALLED = "called"
    NO_SUCH_CALL = "made no such call"
    RUNNING = "running"
    HOLDING_THE_GIL = "running, holding the GIL"
    STOPPED = "stopped by a signal"
    FINISHED = "finished"
    BYSTANDER = "finished, not waited for"
    """It has finished, and no rank waits for it."""
    UNDECIDED = "beyond what a dry run can tell"
    SKIPPED = "skipped"
    FAILED = "failed"
    DIED = "died"
    LOST = "lost with its host"
    KILLED_BY_TEST = "killed by the test"
    FROZEN_BY_TEST = "frozen by the test"


@frozen
class Row:
    """A set of ranks that did the same thing in the same place."""

    status: Status
    call: Call | None = None
    site: Site | None = None
    chain: Chain = ()
    ranks: tuple[int, ...] = ()
    peers: tuple[int | None, ...] = ()
    """For a send or a receive, the peer of each rank."""
    other_groups: int = 0
    """On how many groups, beside that of `call`, these ranks do the same."""
    is_aside: bool = False
    """No rank waits for these, but some do for others on the same line."""

    @property
    def is_busy(self) -> bool:
        """Whether it is up to these ranks to go on, and not to their peers."""
        return self.status in (Status.RUNNING, Status.HOLDING_THE_GIL, Status.STOPPED)

    @property
    def handling(self) -> str | None:
        return self.call.handling if self.call else None


def of_ranks(
    records: Sequence[RankRecord], waits: Mapping[int, Wait], singles_out: bool = False
) -> list[Row]:
    """With `singles_out`, the ranks that others wait for do not share a row with the rest."""
    awaited = set().union(*{id(wait.absent): wait.absent for wait in waits.values()}.values())
    rows = {}
    for record in filter(lambda record: record.takes_part, records):
        wait = waits.get(record.rank)
        row = _calling(Status.WAITING, wait.call, record) if wait else _not_waiting(record)
        is_bystander = row.status is Status.FINISHED and awaited and record.rank not in awaited
        rows[record.rank] = Row(Status.BYSTANDER) if is_bystander else row
    lines = {rows[rank].site for rank in awaited & waits.keys()} if singles_out else ()
    for rank in waits.keys() - awaited if lines else ():
        if rows[rank].site in lines:
            rows[rank] = dataclasses.replace(rows[rank], is_aside=True)
    return _fold(rows)


def of_calls(matched: MatchedCalls, records: Sequence[RankRecord]) -> list[Row]:
    rows = {
        part.rank: _calling(Status.CALLED, part.call, records[part.rank]) for part in matched.parts
    }
    return _fold(rows | dict.fromkeys(matched.absent, Row(Status.NO_SUCH_CALL)))


def of_waiting(calls: Sequence[IssuedCall], records: Sequence[RankRecord]) -> list[Row]:
    """For ranks that would wait in those calls, wherever they are in fact."""
    return _fold(
        {each.rank: _calling(Status.WAITING, each.call, records[each.rank]) for each in calls}
    )


def _calling(status: Status, call: Call, record: RankRecord) -> Row:
    main = record.reply.main if record.reply else None
    if call.site is None and main and main.activity is Activity.WAITS_FOR_THREAD:
        # A library's thread made the call, and the user's line is the one that waits for it.
        site = main.site and main.site._replace(via=main.site.via or frames.via(call.chain))
        return Row(status, call, site, (*main.chain, *call.chain))
    return Row(status, call, call.site, call.chain)


def _not_waiting(record: RankRecord) -> Row:
    main = record.reply.main if record.reply else None
    if record.lost:
        return Row(Status.LOST)
    if record.struck_on_purpose:
        status = Status.KILLED_BY_TEST if record.killed_on_purpose else Status.FROZEN_BY_TEST
        return Row(status, site=record.fired[-1].site)
    has_quit = record.death is not None and record.death.code == 0 and record.result is not None
    if record.death and not has_quit:
        return Row(Status.DIED, site=stacks.site(record.stack))
    if record.has_failed:
        return Row(Status.FAILED, site=record.raised[-1].site)
    if record.is_undecided:
        return Row(Status.UNDECIDED)
    if record.skipped:
        return Row(Status.SKIPPED, site=record.skipped.site)
    if record.finished or has_quit or (main and main.has_returned):
        return Row(Status.FINISHED)
    site = (main.site if main else None) or stacks.site(record.stack)
    if record.stopped_by_signal:
        return Row(Status.STOPPED, site=site)
    return Row(Status.HOLDING_THE_GIL if record.unresponsive else Status.RUNNING, site=site)


def _fold(rows: Mapping[int, Row]) -> list[Row]:
    """The odd ranks out come first: the fewest, and among as few those that others wait for."""
    alike: dict[Row, dict[int, int | None]] = collections.defaultdict(dict)
    for rank, row in sorted(rows.items()):
        call = row.call
        if call and call.peer is not None:
            call = dataclasses.replace(call, peer=None)
        alike[dataclasses.replace(row, call=call)][rank] = row.call.peer if row.call else None
    folded = [
        dataclasses.replace(row, ranks=tuple(peers), peers=tuple(peers.values()))
        for row, peers in alike.items()
    ]
    if len(folded) > _MOST_BY_GROUP:
        folded = _fold_groups(folded)
    sizes = collections.Counter(len(row.ranks) for row in folded if row.call)
    return sorted(
        folded,
        key=lambda row: (
            row.is_aside or row.status in (Status.BYSTANDER, Status.UNDECIDED),
            not row.handling,
            len(row.ranks),
            bool(row.call),
            -conditions_around(row.chain) if sizes[len(row.ranks)] > 1 else 0,
            -row.ranks[0],
        ),
    )


def _fold_groups(rows: Sequence[Row]) -> list[Row]:
    """In a large mesh each group along a dimension would have a row of its own."""
    alike: dict[object, list[Row]] = collections.defaultdict(list)
    for row in rows:
        call, group = row.call, row.call and row.call.group
        if call and group:
            call = call.on_any_group()
        size = len(group.members) if group else 0
        alike[row.status, call, row.site, row.chain, row.is_aside, size].append(row)
    folded = []
    for same in alike.values():
        pairs = sorted(pair for row in same for pair in zip(row.ranks, row.peers, strict=True))
        ranks, peers = zip(*pairs, strict=True)
        folded.append(
            dataclasses.replace(same[0], ranks=ranks, peers=peers, other_groups=len(same) - 1)
        )
    return folded
