"""Finds the causes that lie in one rank: an exception, a death, a failed report or silence."""

from __future__ import annotations

import collections
import re
import signal
from collections.abc import Iterator, Sequence

from disttest import errors
from disttest._diagnosis import causes
from disttest._evidence import stacks
from disttest._evidence.records import RankRecord, Rules
from disttest._platform import processes
from disttest._protocol import events
from disttest._trace.matching import Matching

_OVERFLOWED_BUFFER = "op.preamble.length <= op.nbytes"
_UNEXPECTED_PASSES = ("[XPASS(strict)]", "Unexpected success")
_NCCL_WATCHDOG = re.compile(r"Watchdog caught collective operation timeout.*")


def exceptions(records: Sequence[RankRecord], later: bool = False) -> Iterator[causes.Exceptions]:
    """Ranks are folded if they raised the same class on the same line, and it counts the same."""
    dead = tuple(record.rank for record in records if record.death and record.death.code)
    alike: dict[object, dict[int, events.Raised]] = collections.defaultdict(dict)
    for record in records:
        for raised in record.raised_later if later else record.raised:
            place = (raised.class_name, raised.site, raised.subtest, raised.origin)
            standing = (raised.xfail_reason is None, raised.retry_policies)
            alike[place, standing].setdefault(record.rank, raised)
    for by_rank in alike.values():
        first = next(iter(by_rank.values()))
        yield causes.Exceptions(
            tuple(by_rank),
            first.site,
            by_rank,
            dead,
            error=first.error,
            time=min(raised.time for raised in by_rank.values()),
            is_consequence=later or first.lost_peer,
        )


def deaths(
    records: Sequence[RankRecord], matching: Matching, rules: Rules
) -> Iterator[causes.Died]:
    alike = collections.defaultdict(list)
    for record in records:
        code = record.exit_code
        if code is not None and not record.killed_on_purpose and not rules.allows_exit(code):
            alike[code, stacks.site(record.stack)].append(record)
    for (code, site), dead in alike.items():
        record, calls = dead[0], matching.calls[dead[0].rank]
        yield causes.Died(
            tuple(each.rank for each in dead),
            site,
            code,
            rules.activity,
            record.stack,
            calls[-1].call if calls else None,
            error=_error_of_death(record, code, rules.activity),
            time=min(each.death.time if each.death else 0.0 for each in dead),
        )


def lost_host(records: Sequence[RankRecord]) -> causes.HostLost | None:
    if not (lost := [record for record in records if record.lost]):
        return None
    return causes.HostLost(tuple(record.rank for record in lost), None, lost[0].lost or "")


def late_deaths(records: Sequence[RankRecord], rules: Rules) -> Iterator[causes.Died]:
    for record in records:
        code = record.exit_code_later
        if code is None or rules.allows_exit(code) or (code == 0 and rules.exits_after_result):
            continue
        activity = rules.activity if rules.ends_gang else "teardown"
        site, error = stacks.site(record.stack), _error_of_death(record, code, activity)
        yield causes.Died(
            (record.rank,), site, code, activity, record.stack, error=error, is_consequence=True
        )


def missing_results(records: Sequence[RankRecord], rules: Rules) -> Iterator[causes.Cause]:
    """The guard of the promise: whatever else went unseen, a rank that says nothing is no pass."""
    for record in records:
        left_as_allowed = record.death is not None and rules.allows_exit(record.death.code)
        has_said_so = left_as_allowed or record.finished
        if record.takes_part and not (has_said_so or record.struck_on_purpose):
            error = errors.ProcessFailure(record.rank, rules.activity, "gave no result")
            yield causes.NoResult((record.rank,), None, error=error)
    expected = rules.expected_exit_code
    if expected and not rules.ends_gang and records[0].exit_code != expected:
        yield causes.MissingExit((0,), None, expected)


def rejected_reports(records: Sequence[RankRecord]) -> list[causes.RejectedReport]:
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
    found = [
        causes.RejectedReport(tuple(sorted(ranks)), None, text, text.startswith(_UNEXPECTED_PASSES))
        for text, ranks in ranks_by_text.items()
    ]
    return sorted(found, key=lambda cause: cause.is_unexpected_pass)


def _error_of_death(record: RankRecord, code: int, activity: str) -> errors.DistributedError:
    if code == -signal.SIGABRT and _OVERFLOWED_BUFFER in record.output:
        return errors.TensorShapeMismatch(None, None)
    if watchdog := _NCCL_WATCHDOG.search(record.output):
        return errors.DistributedError.from_exception(RuntimeError(watchdog[0]))
    return errors.ProcessFailure(record.rank, activity, processes.describe_exit(code))
