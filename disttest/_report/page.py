"""One self-contained HTML page for a run's failures, with a lane of operations for each rank."""

from __future__ import annotations

import collections
import html
from collections.abc import Sequence

from disttest._diagnosis.matching import IssuedCall, MatchedCalls, Matching
from disttest._diagnosis.verdict import Verdict
from disttest._report import tables, wording

_COLUMNS_BEFORE = 6
_COLUMNS_AFTER = 3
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
    outputs = "".join(
        f"<details><summary>Output of rank {record.rank}</summary>"
        f"<pre>{_text(record.output)}</pre></details>"
        for record in verdict.records
        if record.output
    )
    return (
        f'<section><h2>{_text(nodeid)}</h2><p class="headline">{_text(headline)}</p>'
        f"{_lanes(verdict)}<pre>{_text(rest.strip(chr(10)))}</pre>{outputs}</section>\n"
    )


def _text(value: object) -> str:
    return html.escape(str(value)).replace("\0", "\\0")


def _is_apart(matched: MatchedCalls) -> bool:
    return bool(matched.absent or matched.disagreement)


def _columns(matching: Matching) -> list[list[MatchedCalls]]:
    """Puts each matched in the first column that comes after all earlier work of its ranks."""
    queues = [
        collections.deque(
            found[1] for one in calls if (found := matching.find(one.rank, one.position))
        )
        for calls in matching.calls
    ]
    placed: set[MatchedCalls] = set()
    columns = []
    while heads := list(dict.fromkeys(queue[0] for queue in queues if queue)):
        ready = [m for m in heads if all(queues[part.rank][0] is m for part in m.parts)]
        columns.append(ready or heads[:1])  # Asynchronous calls may cross.
        placed.update(columns[-1])
        for queue in queues:
            while queue and queue[0] in placed:
                queue.popleft()
    return columns


def _lanes(verdict: Verdict) -> str:
    if verdict.rules.single_process:
        return ""
    columns = _columns(verdict.matching)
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
    ends = {rank: tables.phrase(row) for row in verdict.rows for rank in row.ranks}
    lanes = "".join(
        f"<tr><th>rank {record.rank}</th>"
        + "".join(_cell(record.rank, columns[at]) for at in shown)
        + f'<td class="end">{_text(ends.get(record.rank, "finished"))}</td></tr>'
        for record in verdict.records
    )
    caption = (
        f"Calls {numbers[shown[0]]} to {numbers[shown[-1]]} of {max(numbers)}" if columns else ""
    )
    return (
        f'<div class="lanes"><table><tr><th></th>{titles}<th>at the end</th></tr>{lanes}</table>'
        f"</div><p><small>{caption or 'No collective was issued'}</small></p>"
    )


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
