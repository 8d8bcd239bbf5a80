"""Finds the causes in which the ranks did not do the same, or not what the test planned."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from disttest._evidence import wording
from disttest._evidence.finding import Finding
from disttest._evidence.records import RankRecord
from disttest._platform import frames
from disttest._protocol import events
from disttest._protocol.commands import NodeKey
from disttest._trace.calls import Site

_MOST_NAMES = 3


class LoneSkip(Finding):
    """A skip, of the test or of a subtest, on some ranks only."""


def lone_skip(records: Sequence[RankRecord]) -> LoneSkip | None:
    skipped = {record.rank: record.skipped for record in records if record.skipped}
    others = tuple(record.rank for record in records if not record.skipped)
    if not skipped or not others:
        return None
    first = next(iter(skipped.values()))
    return _lone_skip(tuple(skipped), first.site, f"({first.reason})", others)


def subtests(records: Sequence[RankRecord]) -> list[dict[int, events.SerializedReport]]:
    """For each subtest, the reports of the ranks that ran it."""
    rows: dict[object, dict[int, events.SerializedReport]] = collections.defaultdict(dict)
    for record in records:
        repeats: collections.Counter[str] = collections.Counter()
        for report in record.result.reports if record.result else ():
            if context := report.get(events.SUBTEST_CONTEXT):
                repeats[str(context)] += 1
                rows[str(context), repeats[str(context)]][record.rank] = report
    return list(rows.values())


def lone_subtest_skips(records: Sequence[RankRecord]) -> Iterator[LoneSkip]:
    for row in subtests(records):
        skipped = tuple(rank for rank, report in row.items() if report["outcome"] == "skipped")
        if 0 < len(skipped) < len(row) and "wasxfail" not in row[skipped[0]]:
            path, line, reason = row[skipped[0]]["longrepr"]
            others = tuple(rank for rank in row if rank not in skipped)
            reason = reason.removeprefix("Skipped: ")
            yield _lone_skip(skipped, frames.site(path, line), f"a subtest ({reason})", others)


def misfired_faults(records: Sequence[RankRecord], has_next_phase: bool) -> Iterator[Finding]:
    # Ranks may plan the same fault from different lines.
    fired = {fault[:4] for record in records for fault in record.fired}
    planned = {fault[:4]: fault for record in records for fault in record.planned}
    killer = next((record for record in records if record.ends_job), None)
    for fault in (fault for key, fault in planned.items() if key not in fired):
        if killer and fault.kind is events.FaultKind.KILL_JOB:
            continue  # It died with the others.
        why = "the rank did not make that call itself"
        if any(own[:4] == fault[:4] for own in records[fault.rank].planned):
            why = f"the rank never came to collective {fault.at_collective}"
        summary = f"faults.{fault.kind.value} never struck: {why}"
        yield Finding("MissedFault", (fault.rank,), fault.site, summary)
    if killer is None and all(record.struck_on_purpose for record in records):
        yield _no_survivor(records, None, "faults struck every rank, so none could pass")
    elif killer is not None and not has_next_phase:
        summary = "faults.kill_job ended the test's last phase, so no rank could pass"
        yield _no_survivor(records, killer.fired[-1].site, summary)


def _no_survivor(records: Sequence[RankRecord], site: Site | None, summary: str) -> Finding:
    remedy = (
        "To kill the job and go on, mark the test distributed(phases=[2, 2]), and call "
        "faults.kill_job() while world.phase is 0"
    )
    everyone = tuple(record.rank for record in records)
    return Finding("NoSurvivor", everyone, site, summary, advice=(remedy,))


def collection_difference(
    records: Sequence[RankRecord],
    expected: Mapping[NodeKey, frozenset[str]],
    path: Path,
    only: frozenset[str] | None,
) -> Finding | None:
    """A test that only some processes see would hang, or never run at all."""
    ranks_by_difference = collections.defaultdict(list)
    for record in records:
        collected = record.finished.collected if record.finished else {}
        found = {child for key in collected if key in expected for child in collected[key]}
        listed = {child for key in collected if key in expected for child in expected[key]}
        extra, missing = found - listed, (listed if only is None else only) - found
        if extra or missing or not collected:
            ranks_by_difference[tuple(sorted(extra)), tuple(sorted(missing))].append(record.rank)
    if not ranks_by_difference:
        return None
    difference, ranks = min(ranks_by_difference.items(), key=lambda entry: len(entry[1]))
    return different_tests(tuple(ranks), path, *difference)


def different_tests(
    ranks: tuple[int, ...], path: Path, extra: Sequence[str], missing: Sequence[str]
) -> Finding:
    parts = [
        f"{verb} {', '.join(name.partition('::')[2] for name in names[:_MOST_NAMES])}"
        + (f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else "")
        for verb, names in (("also has", extra), ("lacks", missing))
        if names
    ]
    difference = " and ".join(parts) or "lacks the file"
    return Finding(
        "ConfigurationError",
        ranks,
        None,
        f"collected different tests from {path.name}: it {difference}",
        advice=(
            "Let neither the rank nor chance decide which tests exist, or what they are called",
            "If the tests depend on WORLD_SIZE at import, run one world size at a time",
        ),
    )


def _lone_skip(
    ranks: tuple[int, ...], site: Site | None, what: str, others: tuple[int, ...]
) -> LoneSkip:
    summary = f"skipped {what}, but {wording.ranks(others)} did not"
    remedy = "Make the condition of the skip the same on every rank"
    return LoneSkip("PartialSkip", ranks, site, summary, advice=(remedy,))
