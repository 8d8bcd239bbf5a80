"""One function for each kind of thing that makes a step fail."""

from __future__ import annotations

import collections
import dataclasses
import re
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from disttest import errors
from disttest._diagnosis import stacks, states, wording
from disttest._diagnosis.matching import Issue, Matching, Meeting
from disttest._diagnosis.records import Interrupted, RankRecord, Rules, TimedOut
from disttest._protocol import events
from disttest._protocol.calls import Call, Site

_ASPECT_NAMES = {
    "family": "operation",
    "counts": "element count",
    "dtype": "dtype",
    "root": "root",
    "reduce_op": "reduce op",
}
_OVERFLOWED_BUFFER = "op.preamble.length <= op.nbytes"
_NCCL_WATCHDOG = re.compile(r"Watchdog caught collective operation timeout.*")
_SAME_ORDER = "Make every member of a group call the same collectives, in the same order"


@dataclasses.dataclass(frozen=True)
class Cause:
    ranks: tuple[int, ...]
    kind: str
    summary: str
    site: Site | None = None
    details: Sequence[str] = ()
    error: errors.DistributedError | None = None
    advice: Sequence[str] = ()
    """Replaces the error's own suggestions."""
    raised: events.Raised | None = None
    time: float = 0.0
    rows: Sequence[states.Row] = ()
    """Replaces the table of where the ranks were at the end."""
    is_consequence: bool = False
    can_be_expected: bool = True
    """Whether an xfail mark covers it."""

    @property
    def suggestions(self) -> Sequence[str]:
        return self.advice or (self.error.recovery_suggestions() if self.error else ())

    def headline(self, single_process: bool = False) -> str:
        who = "" if single_process else f"{wording.ranks(self.ranks)}: "
        summary = self.summary.strip().partition("\n")[0][:400]
        return f"{who}{self.kind}{wording.at(self.site)}{': ' if summary else ''}{summary}"


def exceptions(records: Sequence[RankRecord], later: bool = False) -> Iterator[Cause]:
    """Ranks that raise the same class on the same line are folded into one cause."""
    dead = [record.rank for record in records if record.death]
    alike: dict[object, dict[int, events.Raised]] = collections.defaultdict(dict)
    for record in records:
        for raised in record.raised_later if later else record.raised:
            expected = raised.xfail_reason is not None
            key = (raised.class_name, raised.site, raised.subtest, raised.lost_peer, expected)
            alike[key].setdefault(record.rank, raised)
    for by_rank in alike.values():
        first = next(iter(by_rank.values()))
        error, kind, summary = first.error, first.class_name, first.message
        if error is not None:
            kind = type(error).__name__
            summary = str(error).removeprefix(f"{kind}: ")
        if first.lost_peer and dead:
            summary = f"lost the connection when {wording.ranks(dead)} died"
        yield Cause(
            tuple(by_rank),
            kind if first.subtest is None else f"{kind} in subtest {first.subtest}",
            summary,
            first.site,
            _other_messages(by_rank, first) if not first.lost_peer else (),
            error,
            raised=first,
            time=min(raised.time for raised in by_rank.values()),
            is_consequence=later or first.lost_peer,
        )


def _other_messages(by_rank: dict[int, events.Raised], shown: events.Raised) -> list[str]:
    ranks_by_text = collections.defaultdict(list)
    for rank, raised in by_rank.items():
        ranks_by_text[raised.message].append(rank)
    if len(ranks_by_text) == 1:
        return []
    lines = [f"The traceback is that of rank {ranks_by_text[shown.message][0]}. The messages:"]
    for text, ranks in ranks_by_text.items():
        lines.append(f"  {wording.ranks(ranks)}: {' '.join(text.split())[:200]}")
    return lines


def deaths(records: Sequence[RankRecord], matching: Matching, rules: Rules) -> Iterator[Cause]:
    alike = collections.defaultdict(list)
    for record in records:
        code = exit_code(record)
        if code is not None and not record.killed_on_purpose and not rules.allows_exit(code):
            alike[code, stacks.site(record.stack)].append(record)
    for (code, site), dead in alike.items():
        record = dead[0]
        how = f"killed by {_signal_name(-code)}" if code < 0 else f"exited with code {code}"
        error: errors.DistributedError = errors.ProcessFailure(record.rank, rules.activity, how)
        details = stacks.render(record.stack)
        if not details and (issues := matching.issues[record.rank]):
            call = issues[-1].call
            details = [f"Its last operation was {wording.operation(call)}{wording.at(call.site)}."]
        if code == -signal.SIGKILL:
            details.append("If nothing else sent SIGKILL, the machine ran out of memory.")
        if code == -signal.SIGABRT and _OVERFLOWED_BUFFER in record.output:
            error = errors.TensorShapeMismatch(None, None)
            how = f"was sent more bytes than its tensor holds, and so {how}"
        elif watchdog := _NCCL_WATCHDOG.search(record.output):
            error = errors.DistributedError.from_exception(RuntimeError(watchdog[0]))
            how = f"NCCL's watchdog saw a collective time out, and so it was {how}"
        yield Cause(
            tuple(each.rank for each in dead),
            type(error).__name__,
            f"{how} during {rules.activity}",
            site,
            details,
            error,
            time=min(each.death.time if each.death else 0.0 for each in dead),
        )


def exit_code(record: RankRecord) -> int | None:
    """To torch's test cases sys.exit(0) is a pass, and other codes end the process."""
    if record.death:
        return record.death.code
    return (record.finished.exit_code or None) if record.finished else None


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def mismatch(meeting: Meeting, hangs: bool) -> Cause:
    aspect = meeting.disagreement
    assert aspect is not None
    sides = collections.defaultdict(list)
    for part in meeting.parts:
        if (value := getattr(part.call, aspect)) is not None:
            sides[value].append(part)

    def trust(side: list[Issue]) -> tuple[bool, int, bool, int]:
        is_root = any(part.rank == part.call.root for part in side) and aspect != "root"
        return all(part.call.handling is None for part in side), len(side), is_root, -side[0].rank

    *odd_sides, usual = sorted(sides.values(), key=trust)
    odd = odd_sides[0]
    mine, theirs = odd[0].call, usual[0].call
    name = _ASPECT_NAMES[aspect]
    ours, others = _value(mine, aspect), _value(theirs, aspect)
    error: errors.DistributedError = errors.InvalidArgument(name, f"is {ours}", others)
    advice: Sequence[str] = (_SAME_ORDER, f"Give the call the same {name} on every rank")
    if aspect == "counts":
        error, advice = errors.TensorShapeMismatch(list(theirs.shapes[0]), list(mine.shapes[0])), ()
    what = "collectives" if aspect == "family" else mine.operation
    summary = (
        f"mismatched {what}: {name} {ours} here, but {others} on "
        f"{wording.ranks(part.rank for part in usual)}{wording.at(theirs.site)}"
    )
    if mine.handling:
        summary += f"; it was handling {mine.handling}"
    rows = states.of_calls({part.rank: part.call for part in meeting.parts}, meeting.absent)
    return Cause(
        tuple(part.rank for side in odd_sides for part in side),
        "Deadlock" if hangs and aspect == "family" else type(error).__name__,
        summary,
        mine.site,
        error=error,
        advice=advice[:1] if aspect == "family" else advice,
        rows=rows,
    )


def _value(call: Call, aspect: str) -> str:
    if aspect == "counts":
        return "+".join(map(str, call.counts or ()))
    return str(call.operation if aspect == "family" else getattr(call, aspect))


def unmatched(meeting: Meeting) -> Cause:
    call = meeting.parts[0].call
    present = tuple(part.rank for part in meeting.parts)
    return Cause(
        present,
        "UnfinishedWork",
        f"the test ended, and {wording.ranks(meeting.absent)} never matched its "
        f"{wording.operation(call)}",
        call.site,
        rows=states.of_calls({part.rank: part.call for part in meeting.parts}, meeting.absent),
        advice=("Wait for each asynchronous call before the test ends", _SAME_ORDER),
    )


def destroyed_group(issues: Sequence[Issue]) -> Cause:
    call = issues[0].call
    return Cause(
        tuple({issue.rank: None for issue in issues if issue.call.site == call.site}),
        "ProcessGroupNotFound",
        f"{call.operation} on a group that has been destroyed",
        call.site,
        error=errors.ProcessGroupNotFound(None, None),
    )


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


def deadlock(rows: Sequence[states.Row]) -> Cause:
    odd, *others = rows
    summary = dataclasses.replace(odd, site=None).summary
    if others:
        most = max(others, key=lambda row: (bool(row.call), len(row.ranks)))
        summary += f", with {wording.ranks(most.ranks)} {most.summary}"
    advice = [_SAME_ORDER]
    if any(row.call and row.call.point_to_point for row in rows):
        advice.insert(0, "Give each send its receive, with one tag; in a ring, use isend or irecv")
    return Cause(odd.ranks, "Deadlock", summary, odd.site, advice=advice)


def halted(
    halt: TimedOut | Interrupted,
    records: Sequence[RankRecord],
    rows: Sequence[states.Row],
    rules: Rules,
) -> Cause:
    busy = [row for row in rows if row.state.startswith(("running", "stopped"))]
    blamed = (busy or [row for row in rows if row.call] or rows)[0]
    doing = dataclasses.replace(blamed, site=None).summary
    details = _stacks(records, first=blamed.ranks)
    if isinstance(halt, Interrupted):
        summary = f"{halt.reason} during {rules.activity}; it was {doing}"
        return Cause(blamed.ranks, "Interrupted", summary, blamed.site, details)
    return Cause(
        blamed.ranks,
        "OperationTimeout",
        f"{rules.activity} passed its timeout of {halt.seconds:g} s; it was still {doing}",
        blamed.site,
        details,
        errors.OperationTimeout(rules.activity, halt.seconds),
        advice=("If it is only slow, raise --case-timeout or the marker's `timeout`",),
    )


def _stacks(records: Sequence[RankRecord], first: Sequence[int]) -> list[str]:
    ranks_by_stack = collections.defaultdict(list)
    for record in sorted(records, key=lambda record: record.rank not in first):
        if not (record.finished or record.death):
            ranks_by_stack[tuple(stacks.render(record.stack))].append(record.rank)
    lines = []
    for stack, ranks in ranks_by_stack.items():
        lines.append(f"Stack of {wording.ranks(ranks)}:")
        lines.extend(stack or ["  none can be had: it is outside the test, or ignores signals"])
    return lines


def failed_reports(records: Sequence[RankRecord]) -> Iterator[Cause]:
    """Failures without an exception: a strict xfail that passed, or a plugin's own verdict."""
    ranks_by_text = collections.defaultdict(list)
    for record in records:
        for report in record.finished.reports if record.finished else ():
            if report["outcome"] == "failed":
                shown = report["longrepr"]
                crash = shown.get("reprcrash") if isinstance(shown, dict) else None
                ranks_by_text[str(crash["message"] if crash else shown)].append(record.rank)
                break
    for text, ranks in ranks_by_text.items():
        summary, *details = text.removeprefix("Failed: ").splitlines() or [""]
        yield Cause(tuple(ranks), "Failed", summary, details=details, can_be_expected=False)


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
    records: Sequence[RankRecord], expected: Mapping[str, frozenset[str]], path: Path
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
