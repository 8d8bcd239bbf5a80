"""Causes in one rank: an exception, a death or a failed report."""

from __future__ import annotations

import collections
import re
import signal
from collections.abc import Iterator, Sequence

from disttest import errors
from disttest._diagnosis import stacks, wording
from disttest._diagnosis.causes.cause import Cause
from disttest._diagnosis.matching import Matching
from disttest._diagnosis.records import RankRecord, Rules
from disttest._platform import processes
from disttest._protocol import events

_OVERFLOWED_BUFFER = "op.preamble.length <= op.nbytes"
_UNEXPECTED_PASSES = ("[XPASS(strict)]", "Unexpected success")
_NCCL_WATCHDOG = re.compile(r"Watchdog caught collective operation timeout.*")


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
        how = processes.describe_exit(code)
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


def late_deaths(records: Sequence[RankRecord], rules: Rules) -> Iterator[Cause]:
    for record in records:
        code = record.exit_code_later
        if code is None or rules.allows_exit(code) or (code == 0 and rules.exits_after_result):
            continue
        summary = f"{processes.describe_exit(code)} during teardown"
        site, details = stacks.site(record.stack), stacks.render(record.stack)
        yield Cause((record.rank,), "ProcessFailure", summary, site, details, is_consequence=True)


def exit_code(record: RankRecord) -> int | None:
    """To torch's test cases sys.exit(0) is a pass, and other codes end the process."""
    if record.death:
        return record.death.code
    return (record.finished.exit_code or None) if record.finished else None


def failed_reports(records: Sequence[RankRecord]) -> list[Cause]:
    """Failures without an exception: a plugin's own verdict, then a strict xfail that passed."""
    ranks_by_text: dict[str, set[int]] = collections.defaultdict(set)
    for record in records:
        explained = {raised.when for raised in (*record.raised, *record.raised_later)}
        for report in record.result.reports if record.result else ():
            if report["outcome"] == "failed" and report["when"] not in explained:
                shown = report["longrepr"]
                crash = shown.get("reprcrash") if isinstance(shown, dict) else None
                ranks_by_text[str(crash["message"] if crash else shown)].add(record.rank)
    found = []
    for text, ranks in ranks_by_text.items():
        summary, *details = text.removeprefix("Failed: ").splitlines() or [""]
        found.append(
            Cause(
                tuple(sorted(ranks)),
                "Failed",
                summary,
                details=details,
                can_be_expected=False,
                is_unexpected_pass=summary.startswith(_UNEXPECTED_PASSES),
            )
        )
    return sorted(found, key=lambda cause: cause.is_unexpected_pass)
