"""A finding: one thing that is wrong with a step, with the words that explain it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from disttest import errors
from disttest._evidence import wording
from disttest._evidence.records import Rules
from disttest._evidence.rows import Row
from disttest._frozen import frozen
from disttest._protocol.events import SerializedReport
from disttest._trace.calls import Site
from disttest._trace.matching import MatchedCalls

NOT_CHECKED = "NotChecked"
WARNING = "CollectiveWarning"
_LONGEST_SUMMARY = 500


@frozen
class Finding:
    """One thing that is wrong with a step, with the ranks and the line to blame."""

    kind: str
    ranks: tuple[int, ...]
    site: Site | None
    summary: str
    _: dataclasses.KW_ONLY
    details: Sequence[str] = ()
    advice: Sequence[str] = ()
    """Replaces the suggestions of `error`."""
    rows: Sequence[Row] = ()
    """Replaces the table of where the ranks were at the end."""
    traceback: SerializedReport | None = None
    has_details_first: bool = False
    """They tell what led to the traceback."""
    error: errors.DistributedError | None = None
    """What it amounts to, for an xfail's `raises` and for a rerun decorator."""
    matched: MatchedCalls | None = None
    """The call that went wrong, if that may come of ranks that fell out of step earlier."""
    figure: Callable[[], object] | None = None
    """Gives the markup that the page shows in place of the calls."""
    folder: Path | None = None
    """Files that show it, which are moved to the logs."""
    time: float = 0.0
    is_consequence: bool = False

    def headline(self, rules: Rules) -> str:
        """The rank, the kind, the line and the cause, on one line."""
        nodes = wording.nodes(self.ranks, rules.nodes)
        who = f"{wording.ranks(self.ranks)}{f' on {nodes}' if nodes else ''}: "
        summary = self.summary.strip().partition("\n")[0][:_LONGEST_SUMMARY]
        who = who if self.ranks and not rules.single_process else ""
        start = f"{who}{self.kind}{wording.at(self.site)}"
        return f"{start}: {summary}" if summary else start

    def as_consequence(self, is_consequence: bool = True) -> Finding:
        return dataclasses.replace(self, is_consequence=is_consequence)


def not_checked(
    what: str, ranks: tuple[int, ...], site: Site | None, reason: str, remedy: str
) -> Finding:
    """The answer of a check that could not look."""
    excuse = f"To pass without that check, use --allow {NOT_CHECKED} or the marker's `allow`"
    summary = f"could not check {what}: {reason}"
    return Finding(NOT_CHECKED, ranks, site, summary, advice=(remedy, excuse))
