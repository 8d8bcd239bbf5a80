"""One self-contained HTML page for a run's failures, with a lane of operations for each rank."""

from __future__ import annotations

import collections
import html
from collections.abc import Callable, Hashable, Mapping, Sequence

from disttest._diagnosis.verdict import Verdict
from disttest._evidence import tables, wording
from disttest._evidence.records import RankRecord
from disttest._trace.matching import IssuedCall, MatchedCalls, Matching

_COLUMNS_BEFORE = 6
_COLUMNS_AFTER = 3
_MOST_FOLDED_LANES = 24
_STYLE = """
:root { color-scheme: light dark; --line: #8885; --bad: #d1242f; --fine: #1a7f3722; }
body { font: 15px/1.45 system-ui, sans-serif; margin: auto; max-width: 76rem; padding: 1rem; }
section { border-top: 1px solid var(--line); margin-top: 2rem; }
h2 { font-size: 1.1rem; overflow-wrap: anywhere; }
.headline { color: var(--bad); font-weight: 600; overflow-wrap: anywhere; }
.lanes { overflow-x: auto; }
table { border-spacing: 4px; font-size: 13px; }
th { padding: 0 8px; text-align: left; white-space: nowrap; }
td { border-radius: 5px; padding: 4px 8px; white-space: nowrap; }
td small { display: block; opacity: .75; }
td.met { background: var(--fine); }
td.apart { background: #d1242f1c; outline: 2px solid var(--bad); outline-offset: -2px; }
td.absent { outline: 2px dashed var(--bad); outline-offset: -2px; }
td.end { border-left: 3px solid var(--line); border-radius: 0; font-style: italic; }
tr.node th { border-bottom: 1px solid var(--line); padding-top: 8px; }
th.parting { color: var(--bad); }
pre { background: #8881; overflow-x: auto; padding: .8rem; font-size: 13px; }
"""


def page(sections: Sequence[str]) -> str:
    count = f"{len(sections)} failed {'test' if len(sections) == 1 else 'tests'}"
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        '<meta name="viewport" content="width=device-width">'
        f"<title>disttest: {count}</title><style>{_STYLE}</style>"
        f"<h1>{count}</h1>\n{''.join(sections)}</html>\n"
    )


def section(nodeid: str, verdict: Verdict, report: str) -> str:
    headline, _, rest = report.partition("\n")
    printers = _folded(verdict, lambda record: record.output)
    outputs = "".join(
        f"<details><summary>Output of {wording.ranks(ranks)}</summary>"
        f"<pre>{_text(output)}</pre></details>"
        for ranks in printers
        if (output := verdict.records[ranks[0]].output)
    )
    return (
        f'<section><h2>{_text(nodeid)}</h2><p class="headline">{_text(headline)}</p>'
        f"{_lanes(verdict)}<pre>{_text(rest.strip(chr(10)))}</pre>{outputs}</section>\n"
    )


def _text(value: object) -> str:
    return html.escape(str(value)).replace("\0", "\\0")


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


def _lanes(verdict: Verdict) -> str:
    if verdict.rules.single_process:
        return ""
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
    titles = "".join(
        f'<th class="parting">{numbers[at]}: they part here</th>'
        if at == parting
        else f"<th>{numbers[at]}</th>"
        for at in shown
    )
    nodes = () if verdict.rules.is_dry_run else verdict.rules.nodes
    headings = {
        node.ranks.start: f'<tr class="node"><th colspan="{len(shown) + 2}">'
        f"{_text(wording.nodes(node.ranks[:1], nodes))}</th></tr>"
        for node in nodes
    }
    lanes = "".join(
        f"{headings.get(ranks[0], '')}<tr><th>{wording.ranks(ranks)}</th>"
        + "".join(_cell(ranks[0], columns[at]) for at in shown)
        + f'<td class="end">{_text(ends.get(ranks[0], "finished"))}</td></tr>'
        for ranks in by_lane
    )
    caption = (
        f"Calls {numbers[shown[0]]} to {numbers[shown[-1]]} of {max(numbers)}" if columns else ""
    )
    if columns and len(by_lane) < len(verdict.records):
        caption += ". A lane of several ranks shows the groups and the peers of its first"
    if left_out := len(verdict.records) - sum(map(len, by_lane)):
        caption += f". {left_out} ranks are not shown"
    return (
        f'<div class="lanes"><table><tr><th></th>{titles}<th>at the end</th></tr>{lanes}</table>'
        f"</div><p><small>{caption or 'No collective was issued'}</small></p>"
    )


def _never_ran(record: RankRecord, verdict: Verdict) -> bool:
    return verdict.rules.is_dry_run and not record.takes_part


def _cell(rank: int, column: Sequence[MatchedCalls]) -> str:
    for matched in column:
        if part := next((part for part in matched.parts if part.rank == rank), None):
            return f'<td class="{"apart" if _is_apart(matched) else "met"}">{_call(part)}</td>'
    if any(rank in matched.absent for matched in column):
        return '<td class="absent">never came</td>'
    return "<td></td>"


def _call(issued: IssuedCall) -> str:
    call = issued.call
    group = "" if call.group is None or call.group.is_default else wording.group(call.group)
    place = f"{call.site.path.rpartition('/')[2]}:{call.site.line}" if call.site else ""
    notes = "".join(
        f"<small>{_text(note)}</small>" for note in (wording.tensors(call), group, place) if note
    )
    return f"{_text(wording.operation(call))}{notes}"
