"""The words for a test that a dry run cannot judge, and the notes under one that it fails."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from disttest._diagnosis import hangs
from disttest._diagnosis.verdict import Verdict
from disttest._dry_run.messages import Limitation, Undecided
from disttest._evidence import wording
from disttest._trace.matching import IssuedCall

_FAMILIAR_NAMES = {"_local_scalar_dense": "item", "is_nonzero": "bool"}


def undecided(ranks_by_cause: Mapping[Undecided, Sequence[int]], is_whole: bool) -> str:
    """Why the test has no verdict. The ranks are named only for the place: none is at fault."""
    first, ranks = max(ranks_by_cause.items(), key=lambda entry: len(entry[1]))
    need, remedy = first.limitation.value
    where = f"on {wording.ranks(ranks)}{wording.at(first.site)}"
    so_far = " Up to there no call was at fault." if is_whole else ""
    return f"dry_run cannot judge this test: {where}, it {need}{_detail(first)}.{so_far} {remedy}"


def notes(verdict: Verdict, chosen: IssuedCall | None, outputs_left_out: int) -> list[str]:
    """For the report of a failure."""
    found = []
    if spared := [record.rank for record in verdict.records if not record.takes_part]:
        found.append(f"the dry run stopped early: {wording.ranks(spared)} never ran")
    if any(isinstance(cause, hangs.Timeout) for cause in verdict.causes):
        found.append(
            "in a dry run each rank is alone, so what it waits for from another never comes"
        )
    if chosen is not None:
        found.append(
            f"the receive from any source of rank {chosen.rank}{wording.at(chosen.call.site)} was "
            f"given the message of rank {chosen.source}; another order may end otherwise"
        )
    if outputs_left_out:
        found.append(f"the output of {outputs_left_out} more ranks is left out; -s shows all")
    return found


def _detail(undecided: Undecided) -> str:
    parts = [_FAMILIAR_NAMES.get(undecided.by, undecided.by)]
    if (source := undecided.source) and undecided.limitation is Limitation.VALUE:
        parts.append(f"from the {source.operation}{wording.at(source.site)}")
    return f" ({', '.join(parts)})" if parts[0] else ""
