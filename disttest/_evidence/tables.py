"""The words for the rows of a verdict: a table, a phrase for each, and their call chains."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from disttest._evidence import wording
from disttest._evidence.rows import Row
from disttest._protocol.places import Node
from disttest._trace.calls import Chain

_MOST_PEERS = 4
_MOST_ROWS = 32


def phrase(row: Row, with_site: bool = True) -> str:
    """Completes a sentence that starts with the ranks."""
    status = f"{row.status.value} in {_operation(row)}" if row.call else row.status.value
    handling = f" while handling {row.handling}" if row.handling else ""
    return f"{status}{wording.at(row.site) if with_site else ''}{handling}"


def render(rows: Sequence[Row], nodes: Sequence[Node] = ()) -> list[str]:
    cells = [
        (
            wording.ranks(row.ranks),
            wording.nodes(row.ranks, nodes),
            row.status.value,
            _operation(row),
            _groups(row),
            wording.tensors(row.call) if row.call else "",
            str(row.site or ""),
        )
        for row in rows[:_MOST_ROWS]
    ]
    lines = wording.table([("", "on", "state", "operation", "group", "tensors", "at"), *cells])
    if rest := [rank for row in rows[_MOST_ROWS:] for rank in row.ranks]:
        lines.append(f"  and {len(rows) - _MOST_ROWS} more rows, for {wording.ranks(rest)}")
    for row in rows[:_MOST_ROWS]:
        if row.handling:
            lines.append(f"  {wording.ranks(row.ranks)} got there while handling {row.handling}")
    return [*lines, *_chains(rows[:_MOST_ROWS])]


def _chains(rows: Sequence[Row]) -> list[str]:
    """Ranks that came the same way share one. A call straight from the test needs none."""
    ranks_by_chain: dict[Chain, list[int]] = collections.defaultdict(list)
    for row in rows:
        if row.chain:
            ranks_by_chain[row.chain].extend(row.ranks)
    if all(len(chain) == 1 for chain in ranks_by_chain):
        return []
    lines = [""]
    for chain, ranks in ranks_by_chain.items():
        lines.append(f"Call chain of {wording.ranks(ranks)}:")
        lines.extend(wording.chain(chain))
    return lines


def _groups(row: Row) -> str:
    first = wording.group(row.call.group) if row.call and not row.call.keys else ""
    return f"{first} and {row.other_groups} more" if first and row.other_groups else first


def _operation(row: Row) -> str:
    return wording.operation(row.call, _peers(row)) if row.call else ""


def _peers(row: Row) -> str:
    names = ["any" if peer is None else str(peer) for peer in row.peers]
    if len(set(names)) == 1:
        return names[0]
    if len(names) <= _MOST_PEERS or row.call is None or row.call.group is None:
        return ", ".join(names)
    size = max(*row.call.group.members, *row.ranks) + 1
    steps = {
        None if peer is None else (peer - rank) % size
        for rank, peer in zip(row.ranks, row.peers, strict=True)
    }
    step = steps.pop()
    if steps or step is None:
        return "various ranks"
    return f"rank+{step}" if step <= size // 2 else f"rank-{size - step}"
