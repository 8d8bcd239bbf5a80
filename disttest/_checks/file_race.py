"""Uses of one path by two ranks that nothing orders."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator

from disttest._checks._check import Check, Effect
from disttest._evidence import wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding, not_checked
from disttest._protocol.events import Observation
from disttest._trace.file_conflicts import FileRace, Hazard

_ADVICE = {
    Hazard.MISSING: (
        "Call dist.barrier() on all ranks between the two lines",
        "For a folder, every rank may call mkdir(parents=True, exist_ok=True)",
    ),
    Hazard.REMOVED: ("Call dist.barrier() on all ranks between the two lines",),
    Hazard.LEFT_OUT: ("Call dist.barrier() on all ranks between the two lines",),
    Hazard.CHANGING: ("Close the file, and then call dist.barrier() on all ranks",),
    Hazard.OTHER_BYTES: (
        "Let one rank write the file, and call dist.barrier() before any rank uses it",
        "Or put the rank's number in the file's name",
    ),
}
_MOST_FINDINGS = 3


def _run(evidence: Evidence) -> Iterator[Finding]:
    alike: dict[object, list[FileRace]] = collections.defaultdict(list)
    for race in sorted(evidence.file_races, key=lambda each: each.use.when.began):
        alike[frozenset((race.use.site, race.change.site)), _is_unsure(race)].append(race)
    certain_first = sorted(alike.values(), key=lambda races: _is_unsure(races[0]))
    return map(_finding, certain_first[:_MOST_FINDINGS])


def _is_unsure(race: FileRace) -> bool:
    return race.hazard is Hazard.UNKNOWN_BYTES or race.use.beside_rpc or race.change.beside_rpc


def _finding(races: list[FileRace]) -> Finding:
    race = min(races, key=lambda each: (each.rank, each.other_rank))
    use, change = race.use, race.change
    ranks = tuple(sorted({each.rank for each in races if each.use.site == use.site}))
    is_removal = race.hazard is Hazard.REMOVED
    changed = (change.removed if is_removal else None) or change.path
    verb = "moves" if is_removal and change.source else change.action.value
    thing = "it" if changed == use.path else f"the folder {os.path.basename(changed)}"
    if race.hazard is Hazard.OTHER_BYTES:
        verb, thing = "gives", "it other bytes"
    folder = os.path.dirname(changed)
    if race.hazard is Hazard.LEFT_OUT:
        folder = os.path.commonpath((os.path.dirname(use.path), changed))
        thing = os.path.relpath(changed, folder)
    summary = (
        f"{use.action.value} {os.path.relpath(use.path, folder)}, but rank "
        f"{race.other_rank} {verb} {thing}{wording.at(change.site)}, and nothing orders the two"
    )
    if _is_unsure(race):
        unseen = "The bytes were" if race.hazard is Hazard.UNKNOWN_BYTES else "An RPC that may is"
        remedy = _ADVICE.get(race.hazard, _ADVICE[Hazard.OTHER_BYTES])[0]
        return not_checked(CHECK.subject, ranks, use.site, f"{summary}. {unseen} not seen", remedy)
    details = [f"Rank {race.rank}'s path is {use.path}"]
    return Finding(
        "FileRace", ranks, use.site, summary, details=details, advice=_ADVICE[race.hazard]
    )


CHECK = Check(
    "races on files",
    _run,
    kinds=("FileRace",),
    effect=Effect.WRONG_DATA,
    needs=(Observation.FILES,),
)
