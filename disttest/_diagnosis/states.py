"""The table of where the ranks were: one row for each set of ranks in the same state."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from disttest._diagnosis import stacks, wording
from disttest._diagnosis.deadlock import Wait
from disttest._diagnosis.records import RankRecord
from disttest._protocol.calls import Call, Site

_MOST_PEERS = 4
_BYSTANDER = "finished, not waited for"


@dataclasses.dataclass(frozen=True)
class Row:
    ranks: tuple[int, ...]
    state: str
    call: Call | None = None
    operation: str = ""
    site: Site | None = None

    @property
    def summary(self) -> str:
        """Completes a sentence that starts with the ranks."""
        return self._summary(wording.at(self.site))

    @property
    def summary_without_site(self) -> str:
        """For a line that gives the site already."""
        return self._summary("")

    def _summary(self, where: str) -> str:
        doing = f"{self.state} in {self.operation}" if self.call else self.state
        handling = f" while handling {self.handling}" if self.handling else ""
        return f"{doing}{where}{handling}"

    @property
    def handling(self) -> str | None:
        return self.call.handling if self.call else None


def of_ranks(records: Sequence[RankRecord], waits: Mapping[int, Wait]) -> list[Row]:
    awaited = {rank for wait in waits.values() for rank in wait.absent}
    states = {}
    for record in records:
        wait = waits.get(record.rank)
        state = ("waiting", wait.call, None) if wait else _activity(record)
        is_bystander = state[0] == "finished" and awaited and record.rank not in awaited
        states[record.rank] = (_BYSTANDER, None, None) if is_bystander else state
    return _fold(states)


def of_calls(calls: Mapping[int, Call], absent: Sequence[int] = ()) -> list[Row]:
    states: dict[int, tuple[str, Call | None, Site | None]]
    states = {rank: ("called", call, None) for rank, call in calls.items()}
    return _fold(states | dict.fromkeys(absent, ("made no such call", None, None)))


def render(rows: Sequence[Row]) -> list[str]:
    cells = [
        (
            wording.ranks(row.ranks),
            row.state,
            row.operation,
            wording.group(row.call.group) if row.call else "",
            wording.tensors(row.call) if row.call else "",
            str(row.site or ""),
        )
        for row in rows
    ]
    lines = wording.table([("", "state", "operation", "group", "tensors", "at"), *cells])
    for row in rows:
        if row.handling:
            lines.append(f"  {wording.ranks(row.ranks)} got there while handling {row.handling}")
    return lines


def _activity(record: RankRecord) -> tuple[str, None, Site | None]:
    if record.killed_on_purpose or record.frozen_on_purpose:
        fault = record.fired[-1]
        return f"{'killed' if fault.kind == 'kill' else 'frozen'} by the test", None, fault.site
    if record.death:
        return "died", None, stacks.site(record.stack)
    if record.has_failed:
        return "failed", None, record.raised[-1].site
    if record.skipped:
        return "skipped", None, record.skipped.site
    if record.finished or (record.sight and record.sight.drains_gpu):
        return "finished", None, None
    seen_at = record.sight.site if record.sight and not record.unresponsive else None
    site = stacks.site(record.stack) or seen_at
    if record.stopped_by_signal:
        return "stopped by a signal", None, site
    return ("running, holding the GIL" if record.unresponsive else "running"), None, site


def _fold(states: Mapping[int, tuple[str, Call | None, Site | None]]) -> list[Row]:
    """The odd ranks out come first: the fewest, and among as few those that others wait for."""
    alike = collections.defaultdict(list)
    for rank, (state, call, site) in sorted(states.items()):
        alike[state, call and dataclasses.replace(call, peer=None), site].append(rank)
    rows = []
    for (state, call, site), ranks in alike.items():
        peers = [states[rank][1].peer for rank in ranks] if call else []  # type: ignore[union-attr]
        operation = wording.operation(call, _peers(ranks, peers, call)) if call else ""
        rows.append(Row(tuple(ranks), state, call, operation, call.site if call else site))
    return sorted(
        rows,
        key=lambda row: (
            row.state == _BYSTANDER,
            not row.handling,
            len(row.ranks),
            bool(row.call),
            -row.ranks[0],
        ),
    )


def _peers(ranks: Sequence[int], peers: Sequence[int | None], call: Call) -> str:
    names = ["any" if peer is None else str(peer) for peer in peers]
    if len(set(names)) == 1:
        return names[0]
    if len(names) <= _MOST_PEERS or call.group is None:
        return ", ".join(names)
    size = max(call.group.members) + 1
    steps = {
        None if peer is None else (peer - rank) % size
        for rank, peer in zip(ranks, peers, strict=True)
    }
    step = steps.pop()
    if steps or step is None:
        return "various ranks"
    return f"rank+{step}" if step <= size // 2 else f"rank-{size - step}"
