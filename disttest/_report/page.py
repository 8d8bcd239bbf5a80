"""One self-contained HTML page for a run's failures, with a lane of operations for each rank."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from disttest._diagnosis.verdict import Verdict
from disttest._evidence import tables, wording
from disttest._evidence.records import RankRecord
from disttest._trace.matching import MatchedCalls, Matching

_COLUMNS_BEFORE = 6
_COLUMNS_AFTER = 3
_MOST_FOLDED_LANES = 24


class _Cell(NamedTuple):
    """One rank's part in one column of the timeline."""

    style: str = ""
    text: str = ""
    notes: Sequence[str] = ()


@functools.cache
def macros() -> Any:
    import jinja2

    source = Path(__file__).with_suffix(".html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True).module


def page(sections: Sequence[object]) -> str:
    return str(macros().page(sections)).replace("\0", "\\0")


def section(nodeid: str, verdict: Verdict, report: str) -> object:
    """The markup for one failed test."""
    headline, _, rest = report.partition("\n")
    outputs = [
        (wording.ranks(ranks), output)
        for ranks in _folded(verdict, lambda record: record.output)
        if (output := verdict.records[ranks[0]].output)
    ]
    has_ranks = verdict.matching.calls and not verdict.rules.single_process
    first = verdict.causes[0] if verdict.causes else None
    figure = first.figure() if first and first.figure else None
    # Lanes say nothing of ranks that all made the same calls and finished.
    is_telling = verdict.rows or any(map(_is_apart, verdict.matching.matches))
    timeline = _timeline(verdict) if has_ranks and is_telling and not figure else None
    return macros().section(nodeid, headline, rest.strip("\n"), timeline, outputs, figure)


def _is_apart(matched: MatchedCalls) -> bool:
    return bool(matched.absent or matched.disagreement)


def _folded(verdict: Verdict, likeness: Callable[[RankRecord], Hashable]) -> list[list[int]]:
    """The ranks, each by itself unless there may be thousands."""
    alike = collections.defaultdict(list)
    for record in verdict.records:
        alike[likeness(record) if verdict.rules.is_dry_run else record.rank].append(record.rank)
    return list(alike.values())


def _ranks_by_lane(verdict: Verdict, ends: Mapping[int, str]) -> list[list[int]]:
    """Ranks share a lane if they differ only in their groups and their peers."""
    matching = verdict.matching
    blamed = set(verdict.causes[0].ranks if verdict.causes else ())

    def likeness(record: RankRecord) -> Hashable:
        found = filter(
            None, (matching.find(r.rank, r.position) for r in matching.calls[record.rank])
        )
        calls = tuple(
            (part.call.operation, part.call.site, part.call.shapes, _is_apart(matched))
            for part, matched in found
        )
        return record.rank in blamed, ends.get(record.rank), calls

    lanes = _folded(verdict, likeness)
    if verdict.rules.is_dry_run:
        lanes.sort(key=lambda ranks: (ranks[0] not in blamed, -len(ranks)))
        others = [ranks for ranks in lanes if ranks[0] not in blamed]
        lanes = lanes[: min(len(lanes) - len(others), _MOST_FOLDED_LANES // 2)] + others
        return sorted(lanes[:_MOST_FOLDED_LANES])
    return lanes


def _columns(matching: Matching, ranks: Sequence[int]) -> list[list[MatchedCalls]]:
    """Puts each matched in the first column that comes after all earlier work of those ranks."""
    queues = [
        collections.deque(
            found[1] for one in matching.calls[rank] if (found := matching.find(rank, one.position))
        )
        for rank in ranks
    ]
    takers = collections.Counter(matched for queue in queues for matched in queue)
    placed: set[MatchedCalls] = set()
    columns = []
    while heads := collections.Counter(queue[0] for queue in queues if queue):
        ready = [matched for matched, count in heads.items() if count == takers[matched]]
        columns.append(ready or list(heads)[:1])  # Asynchronous calls may cross.
        placed.update(columns[-1])
        for queue in queues:
            while queue and queue[0] in placed:
                queue.popleft()
    return columns


def _timeline(verdict: Verdict) -> dict[str, object]:
    phrases = [(row, tables.phrase(row)) for row in verdict.rows]
    ends = {rank: phrase for row, phrase in phrases for rank in row.ranks}
    ends |= {record.rank: "never ran" for record in verdict.records if _never_ran(record, verdict)}
    by_lane = _ranks_by_lane(verdict, ends)
    columns = _columns(verdict.matching, [ranks[0] for ranks in by_lane])
    parting = next((at for at, each in enumerate(columns) if any(map(_is_apart, each))), None)
    centre = len(columns) if parting is None else parting
    shown = range(max(0, centre - _COLUMNS_BEFORE), min(len(columns), centre + _COLUMNS_AFTER + 1))
    # Early calls may have been forgotten, so a column takes its number from its calls.
    numbers = [max(part.ordinal for each in column for part in each.parts) for column in columns]
    nodes = () if verdict.rules.is_dry_run else verdict.rules.nodes
    headings = {node.ranks.start: wording.nodes(node.ranks[:1], nodes) for node in nodes}
    lanes = [
        {
            "node": headings.get(ranks[0]),
            "ranks": wording.ranks(ranks),
            "cells": [_cell(ranks[0], columns[at]) for at in shown],
            "end": ends.get(ranks[0], "finished"),
        }
        for ranks in by_lane
    ]
    caption = (
        f"Calls {numbers[shown[0]]} to {numbers[shown[-1]]} of {max(numbers)}" if columns else ""
    )
    if columns and len(by_lane) < len(verdict.records):
        caption += ". A lane of several ranks shows the groups and the peers of its first"
    if left_out := len(verdict.records) - sum(map(len, by_lane)):
        caption += f". {left_out} ranks are not shown"
    titles = [(numbers[at], at == parting) for at in shown]
    return {"titles": titles, "lanes": lanes, "caption": caption or "No collective was issued"}


def _never_ran(record: RankRecord, verdict: Verdict) -> bool:
    return verdict.rules.is_dry_run and not record.takes_part


def _cell(rank: int, column: Sequence[MatchedCalls]) -> _Cell:
    for matched in column:
        if call := next((part.call for part in matched.parts if part.rank == rank), None):
            group = "" if call.group is None or call.group.is_default else wording.group(call.group)
            place = f"{call.site.path.rpartition('/')[2]}:{call.site.line}" if call.site else ""
            notes = (wording.tensors(call), group, place)
            return _Cell("apart" if _is_apart(matched) else "met", wording.operation(call), notes)
    is_absent = any(rank in matched.absent for matched in column)
    return _Cell("absent", "never came") if is_absent else _Cell()
