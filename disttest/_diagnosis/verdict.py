"""The verdict on a step: a pure function of what the ranks reported and how they ended."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Literal

from disttest._diagnosis import causes, deadlock, states, wording
from disttest._diagnosis.causes import Cause
from disttest._diagnosis.matching import MatchedCalls, Matching
from disttest._diagnosis.records import Deadlocked, Halt, Interrupted, RankRecord, Rules
from disttest._protocol import events


@dataclasses.dataclass(frozen=True)
class Verdict:
    outcome: Literal["passed", "skipped", "failed"]
    records: Sequence[RankRecord]
    matching: Matching
    rules: Rules
    causes: Sequence[Cause] = ()
    """The first cause comes first."""
    rows: Sequence[states.Row] = ()
    xfail_reason: str | None = None
    gang_is_sound: bool = False
    warnings: Sequence[events.RecordedWarning] = ()
    stops_run: str | None = None


def judge(
    records: Sequence[RankRecord], matching: Matching, rules: Rules, halt: Halt | None = None
) -> Verdict:
    all_skipped = all(record.skipped for record in records)
    rows: list[states.Row] = []
    found = sorted(
        [*causes.exceptions(records), *causes.deaths(records, matching, rules)],
        key=lambda cause: (cause.is_consequence, _is_expected(cause), cause.time),
    )
    if found or halt:
        rows = states.of_ranks(records, deadlock.waits(records, matching, rules.check_collectives))
    if any(record.skipped for record in records) and not all_skipped:
        # An abort or a lost connection may only mean that the ranks' paths have parted.
        at = sum(1 for cause in found if _stands_alone(cause))
        found.sort(key=lambda cause: not _stands_alone(cause))
        found.insert(at, causes.lone_skip(records))
    if rules.check_collectives and (garbled := _first_mismatch(records, matching, found, halt)):
        following = [dataclasses.replace(cause, is_consequence=True) for cause in found]
        found = [causes.mismatch(garbled, hangs=isinstance(halt, Deadlocked)), *following]
        if isinstance(halt, Deadlocked):
            halt = None
    if isinstance(halt, Deadlocked):
        found = found or [causes.deadlock(rows)]
    elif halt is not None:
        at = 0 if isinstance(halt, Interrupted) else len(found)
        found.insert(at, causes.halted(halt, records, rows, rules))
    if not found and not all_skipped:
        found.extend(_omissions(records, matching, rules))
    if not found:
        found.extend(causes.failed_reports(records))
    if not found:
        return Verdict(
            "skipped" if all_skipped else "passed",
            records,
            matching,
            rules,
            gang_is_sound=_is_sound(records, matching),
            warnings=list(_warnings(records, matching)) if rules.check_collectives else (),
        )
    if found[0].is_consequence:
        found = _blame_for_lost_connection(found, records)
    found[0] = causes.timed_out_on_absence(found[0], matching, rows)
    later = [*causes.exceptions(records, later=True), *causes.late_deaths(records, rules)]
    xfail_reason = None if isinstance(halt, Interrupted) else _xfail_reason(found, records)
    unexpected = [cause for cause in later if cause.is_users_own and not _is_expected(cause)]
    unexpected += [each for each in causes.failed_reports(records) if not each.is_unexpected_pass]
    if xfail_reason is not None and unexpected:
        found[:0] = [dataclasses.replace(cause, is_consequence=False) for cause in unexpected]
        later, xfail_reason = [cause for cause in later if cause not in unexpected], None
    return Verdict(
        "failed",
        records,
        matching,
        rules,
        [*found, *later],
        rows,
        xfail_reason,
        stops_run=_reason_to_stop(found, halt),
    )


def failure(cause: Cause, like: Verdict) -> Verdict:
    """For a fault that only the controller can see."""
    return Verdict("failed", like.records, like.matching, like.rules, [cause])


def _is_expected(cause: Cause) -> bool:
    return cause.raised is not None and cause.raised.xfail_reason is not None


def _stands_alone(cause: Cause) -> bool:
    is_abort = cause.raised is None and cause.kind == "TensorShapeMismatch"
    return not (cause.is_consequence or is_abort or _is_expected(cause))


def _first_mismatch(
    records: Sequence[RankRecord], matching: Matching, found: Sequence[Cause], halt: Halt | None
) -> MatchedCalls | None:
    """A mismatch counts unless the test expected it, or it came of an earlier failure or skip."""
    garbled = next((meeting for meeting in matching.meetings if meeting.disagreement), None)
    if garbled is None or isinstance(halt, Interrupted):
        return None
    for record in records:
        raised_by_torch = any(raised.error or raised.lost_peer for raised in record.raised)
        if record.saw_error and not raised_by_torch:
            return None
    is_native = any(part.call.waited_unseen for part in garbled.parts)
    if not found and halt is None and is_native and _native_call_failed(matching):
        return None
    for part in garbled.parts:
        record = records[part.rank]
        ends = [each.position for each in (*record.raised, record.skipped) if each]
        if part.position >= min(ends, default=math.inf) or (ends and part.call.handling):
            return None
    return garbled


def _native_call_failed(matching: Matching) -> bool:
    """torch waits for what its C++ issues. So if that is unmatched, the test caught an error."""
    return any(
        meeting.absent and meeting.parts[0].call.waited_unseen for meeting in matching.meetings
    )


def _omissions(records: Sequence[RankRecord], matching: Matching, rules: Rules) -> Iterator[Cause]:
    """What is wrong with a step in which no rank complained."""
    yield from causes.missed_faults(records)
    yield from causes.lone_subtest_skips(records)
    hit = [record for record in records if record.killed_on_purpose or record.frozen_on_purpose]
    if len(hit) == len(records):
        everyone = tuple(record.rank for record in records)
        yield Cause(everyone, "NoSurvivor", "faults struck every rank, so none could pass")
    for record in records:
        # The guard of the promise: whatever else went unseen, silence is no pass.
        if not (record.finished or record.gone or record.frozen_on_purpose):
            yield Cause((record.rank,), "ProcessFailure", f"gave no result for {rules.activity}")
    if rules.expected_exit_code and causes.exit_code(records[0]) != rules.expected_exit_code:
        summary = f"ended normally, but the test expects exit code {rules.expected_exit_code}"
        yield Cause((0,), "AssertionError", summary)
    if not rules.check_collectives or hit or any(r.saw_error or r.death for r in records):
        return
    if stale := [one for issues in matching.issues for one in issues if one.call.group_destroyed]:
        yield causes.destroyed_group(stale)
    lonely = next((meeting for meeting in matching.meetings if meeting.absent), None)
    if lonely is None or _has_other_threads(records) or _native_call_failed(matching):
        return
    # A rank whose group could not be told may have made the matching call.
    if all(one.call.group for rank in lonely.absent for one in matching.issues[rank]):
        yield causes.unmatched(lonely)


def _has_other_threads(records: Sequence[RankRecord]) -> bool:
    return any(record.finished and record.finished.other_threads for record in records)


def _is_sound(records: Sequence[RankRecord], matching: Matching) -> bool:
    results = [record.finished for record in records if record.finished and not record.gone]
    return (
        len(results) == len(records)
        and len({result.groups_made for result in results}) == 1
        and all(result.group_intact for result in results)
        and not any(each.saw_error or each.never_waited or each.exit_code for each in results)
        and not any(meeting.absent or meeting.disagreement for meeting in matching.meetings)
    )


def _warnings(
    records: Sequence[RankRecord], matching: Matching
) -> Iterator[events.RecordedWarning]:
    texts = {}
    for meeting in matching.meetings:
        if meeting.differs_in_shape and not meeting.disagreement:
            rows = states.of_calls({part.rank: part.call for part in meeting.parts})
            shapes = "; ".join(
                f"{wording.ranks(row.ranks)} {wording.tensors(row.call)}{wording.at(row.site)}"
                for row in rows
                if row.call
            )
            call = meeting.parts[0].call
            texts[f"{call.operation} has one element count in several shapes: {shapes}"] = call
    for record in records:
        for position in record.finished.never_waited if record.finished else ():
            if issue := matching.issue_at(record.rank, position):
                texts[f"the test never waited for this {issue.call.operation}"] = issue.call
    for text, call in texts.items():
        yield events.RecordedWarning("CollectiveWarning", text, *(call.site or ("", 0)))


def _blame_for_lost_connection(found: list[Cause], records: Sequence[RankRecord]) -> list[Cause]:
    """No rank failed or died of itself, so point at those that closed their connections."""
    first = dataclasses.replace(found[0], is_consequence=False)
    left = [r.rank for r in records if r.finished and (r.gone or not r.finished.group_intact)]
    if left:
        summary = "finished and left its group while others were still using it"
        return [Cause(tuple(left), "CommunicationError", summary, error=first.error), *found]
    return [first, *found[1:]]


def _xfail_reason(found: Sequence[Cause], records: Sequence[RankRecord]) -> str | None:
    """Every cause that is not a mere consequence must be one that each of its ranks expected."""
    reasons = []
    for cause in found:
        if cause.is_consequence:
            continue
        if cause.raised is not None:
            reasons.append(cause.raised.xfail_reason)
            continue
        classes = {kind.__name__ for kind in type(cause.error or RuntimeError()).__mro__}
        for mark in (records[rank].expects_failure for rank in cause.ranks):
            expected = (
                mark
                and cause.can_be_expected
                and (mark.class_names is None or mark.class_names & classes)
            )
            reasons.append(mark.reason if mark and expected else None)
    return None if None in reasons else reasons[0]


def _reason_to_stop(found: Sequence[Cause], halt: Halt | None) -> str | None:
    if isinstance(halt, Interrupted):
        return halt.reason
    ending = next((cause for cause in found if cause.raised and cause.raised.ends_run), None)
    return f"{wording.ranks(ending.ranks)} ended the run" if ending else None
