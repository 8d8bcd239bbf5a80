"""Causes in which the ranks did not do the same, or not what the test planned."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from disttest._diagnosis import wording
from disttest._diagnosis.causes.cause import Cause
from disttest._diagnosis.records import RankRecord
from disttest._platform import frames
from disttest._protocol import events
from disttest._protocol.commands import NodeKey


def lone_skip(records: Sequence[RankRecord]) -> Cause:
    skipped = {record.rank: record.skipped for record in records if record.skipped}
    first = next(iter(skipped.values()))
    others = wording.ranks(record.rank for record in records if not record.skipped)
    return Cause(
        tuple(skipped),
        "PartialSkip",
        f"skipped ({first.reason}), but {others} did not",
        first.site,
        advice=("Make the condition of the skip the same on every rank",),
    )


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


def lone_subtest_skips(records: Sequence[RankRecord]) -> Iterator[Cause]:
    for row in subtests(records):
        skipped = [rank for rank, report in row.items() if report["outcome"] == "skipped"]
        if 0 < len(skipped) < len(row) and "wasxfail" not in row[skipped[0]]:
            path, line, reason = row[skipped[0]]["longrepr"]
            others = wording.ranks(rank for rank in row if rank not in skipped)
            summary = (
                f"skipped a subtest ({reason.removeprefix('Skipped: ')}), but {others} did not"
            )
            yield Cause(tuple(skipped), "PartialSkip", summary, frames.site(path, line))


def missed_faults(records: Sequence[RankRecord]) -> Iterator[Cause]:
    # Ranks may plan the same fault from different lines.
    fired = {fault[:4] for record in records for fault in record.fired}
    planned = {fault[:4]: fault for record in records for fault in record.planned}
    for fault in (fault for key, fault in planned.items() if key not in fired):
        planned_there = any(own[:4] == fault[:4] for own in records[fault.rank].planned)
        why = "the rank did not make that call itself"
        if planned_there:
            why = f"the rank never came to collective {fault.at_collective}"
        summary = f"faults.{fault.kind} never struck: {why}"
        yield Cause((fault.rank,), "MissedFault", summary, fault.site)


def collection_difference(
    records: Sequence[RankRecord], expected: Mapping[NodeKey, frozenset[str]], path: Path
) -> Cause | None:
    """A test that only some processes see would hang, or never run at all."""
    ranks_by_text = collections.defaultdict(list)
    for record in records:
        collected = record.finished.collected if record.finished else {}
        shared = [key for key in collected if key in expected]
        extra = sorted(child for key in shared for child in collected[key] - expected[key])
        missing = sorted(child for key in shared for child in expected[key] - collected[key])
        parts = [
            f"{verb} {', '.join(name.partition('::')[2] for name in names[:3])}"
            + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            for verb, names in (("also has", extra), ("lacks", missing))
            if names
        ]
        if parts or not collected:
            ranks_by_text[" and ".join(parts) or "lacks the file"].append(record.rank)
    if not ranks_by_text:
        return None
    text, ranks = min(ranks_by_text.items(), key=lambda entry: len(entry[1]))
    summary = f"collected different tests from {path.name}: it {text}"
    advice = (
        "Let neither the rank nor chance decide which tests exist, or what they are called",
        "If the tests depend on WORLD_SIZE at import, run one world size at a time",
    )
    return Cause(tuple(ranks), "ConfigurationError", summary, advice=advice)
