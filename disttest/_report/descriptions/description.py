"""What a report says of one cause."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from disttest._diagnosis.causes import Cause
from disttest._diagnosis.verdict import Verdict
from disttest._evidence import wording
from disttest._evidence.rows import Row
from disttest._protocol.events import SerializedReport

SAME_ORDER = "Make every member of a group call the same collectives, in the same order"
_LONGEST_SUMMARY = 500


@dataclasses.dataclass(frozen=True)
class Description:
    """The texts that explain a cause."""

    kind: str
    summary: str
    details: Sequence[str] = ()
    advice: Sequence[str] = ()
    """Replaces the suggestions of the cause's error."""
    rows: Sequence[Row] = ()
    """Replaces the table of where the ranks were at the end."""
    traceback: SerializedReport | None = None


@functools.singledispatch
def describe(cause: Cause, verdict: Verdict | None) -> Description:
    """The verdict is None for a doubt that has not failed anything yet."""
    raise TypeError(f"there are no words for {type(cause).__name__}")


def headline(cause: Cause, verdict: Verdict) -> str:
    """The rank, the kind, the line and the cause, on one line."""
    description = describe(cause, verdict)
    nodes = wording.nodes(cause.ranks, verdict.rules.nodes)
    who = (
        ""
        if verdict.rules.single_process
        else f"{wording.ranks(cause.ranks)}{f' on {nodes}' if nodes else ''}: "
    )
    summary = description.summary.strip().partition("\n")[0][:_LONGEST_SUMMARY]
    return f"{who}{description.kind}{wording.at(cause.site)}{': ' if summary else ''}{summary}"
