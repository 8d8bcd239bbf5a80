"""The failures that lie in one rank: an exception, a death, a failed report, or no result."""

from __future__ import annotations

import collections
import re
import signal
from collections.abc import Iterator, Sequence

from disttest import errors
from disttest._evidence import stacks, wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._evidence.records import RankRecord, Rules
from disttest._frozen import frozen
from disttest._platform import processes
from disttest._protocol import events
from disttest._trace.matching import IssuedCall

_OVERFLOWED_BUFFER = "op.preamble.length <= op.nbytes"
_UNEXPECTED_PASSES = ("[XPASS(strict)]", "Unexpected success")
_NCCL_WATCHDOG = re.compile(r"Watchdog caught collective operation timeout.*")
_GLOO_ALONE = (
    'NCCL has no monitored_barrier. Call it on a new_group(backend="gloo"), or use barrier'
)


@frozen
class Exceptions(Finding):
    """An exception of one class on one line, on one rank or more."""

    first: events.Raised


class Died(Finding):
    """The end of a rank's process, by a signal or an exit."""


class LeftEarly(Finding):
    """A rank that finished, and closed its connections, without a call that the others made."""


class HostLost(Finding):
    """The death of a host, or of the way to it. It ends the run."""


class NoResult(Finding):
    """A rank that gave no result, for no reason that is known."""


class RejectedReport(Finding):
    """A failure without an exception: a plugin's own verdict."""


class UnexpectedPass(RejectedReport):
    """A strict xfail that passed. It stands only if no other rank or later phase fails."""


def exceptions(records: Sequence[RankRecord], later: bool = False) -> Iterator[Exceptions]:
    """Ranks are folded if they raised the same class on the same line, and it counts the same."""
    dead = [record.rank for record in records if record.death and record.death.code]
    alike: dict[object, dict[int, events.Raised]] = collections.defaultdict(dict)
    for record in records:
        for raised in record.raised_later if later else record.raised:
            place = (raised.class_name, raised.site, raised.subtest, raised.origin)
            standing = (raised.xfail_reason is None, raised.retry_policies)
            alike[place, standing].setdefault(record.rank, raised)
    for by_rank in alike.values():
        first = next(iter(by_rank.values()))
        kind, summary = first.class_name, first.message
        if first.error is not None:
            kind = type(first.error).__name__
            summary = str(first.error).removeprefix(f"{kind}: ")
        if first.lost_peer and dead:
            summary = f"lost the connection when {wording.ranks(dead)} died"
        yield Exceptions(
            kind if first.subtest is None else f"{kind} in subtest {first.subtest}",
            tuple(by_rank),
            first.site,
            summary,
            first,
            details=[] if first.lost_peer else _messages(by_rank),
            advice=(_GLOO_ALONE,) if "only implemented for GLOO" in first.message else (),
            traceback=first.report,
            error=first.error,
            time=min(raised.time for raised in by_rank.values()),
            is_consequence=later or first.lost_peer,
        )


def deaths(evidence: Evidence) -> Iterator[Finding]:
    rules, alike = evidence.rules, collections.defaultdict(list)
    for record in evidence.records:
        code = record.exit_code
        if code is not None and not record.killed_on_purpose and not rules.allows_exit(code):
            alike[code, stacks.site(record.stack)].append(record)
    for (code, _), dead in alike.items():
        yield _died(dead, code, rules.activity, evidence.matching.calls[dead[0].rank])


def late_deaths(records: Sequence[RankRecord], rules: Rules) -> Iterator[Finding]:
    for record in records:
        code = record.exit_code_later
        if code is None or rules.allows_exit(code) or (code == 0 and rules.exits_after_result):
            continue
        activity = rules.activity if rules.ends_gang else "teardown"
        yield _died([record], code, activity, ()).as_consequence()


def lost_host(records: Sequence[RankRecord], rules: Rules) -> HostLost | None:
    if not (lost := [record for record in records if record.lost]):
        return None
    return HostLost(
        "HostLost",
        tuple(record.rank for record in lost),
        None,
        f"the host was lost during {rules.activity}: {lost[0].lost}",
        advice=(
            "Read that host's own output and system log, and check its link to the first host",
        ),
    )


def missing_results(records: Sequence[RankRecord], rules: Rules) -> Iterator[Finding]:
    """Ranks that said nothing. Whatever else went unseen, that is never a pass."""
    for record in records:
        left_as_allowed = record.death is not None and rules.allows_exit(record.death.code)
        has_said_so = left_as_allowed or record.finished
        if record.takes_part and not (has_said_so or record.struck_on_purpose):
            error = errors.ProcessFailure(record.rank, rules.activity, "gave no result")
            summary = f"gave no result for {rules.activity}"
            yield NoResult("ProcessFailure", (record.rank,), None, summary, error=error)
    expected = rules.expected_exit_code
    if expected and not rules.ends_gang and records[0].exit_code != expected:
        summary = f"ended normally, but the test expects exit code {expected}"
        yield Finding("AssertionError", (0,), None, summary)


def rejected_reports(records: Sequence[RankRecord]) -> list[RejectedReport]:
    """A plugin's own verdicts come first, then a strict xfail that passed."""
    ranks_by_text: dict[str, set[int]] = collections.defaultdict(set)
    for record in records:
        explained = {raised.when for raised in (*record.raised, *record.raised_later)}
        for report in record.result.reports if record.result else ():
            if report["outcome"] == "failed" and report["when"] not in explained:
                shown = report["longrepr"]
                crash = shown.get("reprcrash") if isinstance(shown, dict) else None
                text = str(crash["message"] if crash else shown)
                ranks_by_text[text.removeprefix("Failed: ")].add(record.rank)
    found = []
    for text, ranks in ranks_by_text.items():
        summary, *details = text.splitlines() or [""]
        kind = UnexpectedPass if text.startswith(_UNEXPECTED_PASSES) else RejectedReport
        found.append(kind("Failed", tuple(sorted(ranks)), None, summary, details=details))
    return sorted(found, key=lambda cause: isinstance(cause, UnexpectedPass))


def _messages(by_rank: dict[int, events.Raised]) -> list[str]:
    ranks_by_text = collections.defaultdict(list)
    for rank, raised in by_rank.items():
        ranks_by_text[raised.message].append(rank)
    if len(ranks_by_text) == 1:
        return []
    lines = [f"The traceback is that of rank {next(iter(by_rank))}. The messages:"]
    for text, ranks in ranks_by_text.items():
        lines.append(f"  {wording.ranks(ranks)}: {' '.join(text[:1000].split())[:200]}")
    return lines


def _died(dead: list[RankRecord], code: int, activity: str, calls: Sequence[IssuedCall]) -> Died:
    record, how = dead[0], processes.describe_exit(code)
    error: errors.DistributedError = errors.ProcessFailure(record.rank, activity, how)
    if code == -signal.SIGABRT and _OVERFLOWED_BUFFER in record.output:
        error = errors.TensorShapeMismatch(None, None)
        how = f"was sent more bytes than its tensor holds, and so {how}"
    elif watchdog := _NCCL_WATCHDOG.search(record.output):
        error = errors.DistributedError.from_exception(RuntimeError(watchdog[0]))
        how = f"NCCL's watchdog saw a collective time out, and so it was {how}"
    details = stacks.render(record.stack)
    if not details and calls:
        last = calls[-1].call
        details = [f"Its last operation was {wording.operation(last)}{wording.at(last.site)}."]
    if code in (-signal.SIGKILL, processes.UNKNOWN_SIGNAL):
        details.append("If nothing else sent SIGKILL, the machine ran out of memory.")
    return Died(
        type(error).__name__,
        tuple(each.rank for each in dead),
        stacks.site(record.stack),
        f"{how} during {activity}",
        details=details,
        error=error,
        time=min(each.death.time if each.death else 0.0 for each in dead),
    )
