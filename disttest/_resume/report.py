"""Turns what a check has tried into findings, one for each cause."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Sequence

from disttest._evidence import wording
from disttest._evidence.finding import Finding
from disttest._resume import crash_points, timeline
from disttest._resume.check import Exploration, Trial
from disttest._resume.trials import Trials

KIND = "ResumeMismatch"
SUBJECT = "that the run resumes as the same run"
_MOST_IDS = 6
_MOST_RANKS = 8


def by_cause(exploration: Exploration) -> list[list[Trial]]:
    """The trials that failed. The earliest is first."""
    groups: dict[Hashable, list[Trial]] = collections.defaultdict(list)
    for each in exploration.trials:
        if mismatch := each.outcome.mismatch:
            groups[mismatch.cause, mismatch.which].append(each)
    return list(groups.values())


def finding(alike: Sequence[Trial], exploration: Exploration, trials: Trials) -> Finding:
    """It comes with a copy of the folder, as the first of those kills left it."""
    point, size, outcome = alike[0]
    assert outcome.mismatch is not None
    (folder := trials.pool.new_path("kept") / f"crash-point-{point.id}").parent.mkdir()
    point.state.write(trials.store, folder)
    change = point.move and point.move.last
    failure = outcome.verdict.causes[0] if outcome.verdict and outcome.verdict.causes else None
    on = "" if size == trials.size else f" on {size} rank{'s' * (size > 1)}"
    ids = list(dict.fromkeys(each.point.id for each in alike))
    others = ", ".join([*ids[1:_MOST_IDS], *["..."] * (len(ids) > _MOST_IDS)])
    # The report shows only the first finding's advice.
    mismatches = filter(None, (each.outcome.mismatch for each in (alike[0], *exploration.trials)))
    remedies = dict.fromkeys(each.cause.value for each in mismatches)
    return Finding(
        KIND,
        (change.rank,) if change else tuple(range(trials.size)),
        change.site if change else None,
        f"after a kill when {point}, the resumed run{on} {outcome.mismatch.text}",
        details=[
            *outcome.mismatch.details,
            f"At crash point {point.id}, whose folder is kept with the logs:",
            *_ranks_at(point),
            *[f"The same cause shows at {len(ids) - 1} more: {others}"] * bool(others),
        ],
        advice=list(remedies),
        rows=(failure.rows or outcome.verdict.rows) if failure and outcome.verdict else (),
        traceback=failure.traceback if failure else None,
        figure=functools.partial(timeline.markup, exploration),
        folder=folder,
        has_details_first=True,
    )


def unknown_point(wanted: str) -> Finding:
    remedy = (
        "Take the id from a rerun line, with the same test, world size and seed. If the test has "
        "changed since, leave out --crash-point"
    )
    summary = f"this run has no crash point {wanted}"
    return Finding("ConfigurationError", (), None, summary, advice=(remedy,))


def _ranks_at(point: crash_points.CrashPoint) -> list[str]:
    lines = [
        f"  rank {move.last.rank} had {crash_points.words(move)}{wording.at(move.last.site)}"
        for move in point.last_moves[:_MOST_RANKS]
    ]
    if idle := [rank for rank, count in enumerate(point.cut) if not count]:
        lines.append(f"  {wording.ranks(idle)} had written nothing")
    return lines
