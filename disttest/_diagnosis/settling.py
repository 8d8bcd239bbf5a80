"""After a rank has failed or ended the job: which others are worth waiting for, and how long."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence

from disttest._diagnosis import deadlock
from disttest._evidence.records import RankRecord, Rules
from disttest._evidence.waits import Wait, Waits
from disttest._protocol.events import Raised

# The words of the system, of torch.save and of transformers.
_MISSING_FILE = re.compile("No such file|does not exist|no file named")


class GracePeriod(enum.Enum):
    """How long the ranks that are still running get."""

    BRIEF = enum.auto()
    """The test has failed for good, and they may only be about to fail alike."""
    LONG = enum.auto()
    """The real cause, or a traceback, may be on its way; or they are tearing down."""
    EXPECTED = enum.auto()
    """An xfail covers whatever they may yet do in the test, even a hang."""
    WHOLE = enum.auto()
    """The failure may be forgiven, and must not hide their own: they get the step's timeout."""


def is_in_trouble(records: Sequence[RankRecord], rules: Rules) -> bool:
    return any(each.has_failed or rules.died_badly(each) or each.ends_job for each in records)


def may_be_forgiven(records: Sequence[RankRecord], rules: Rules) -> bool:
    """Whether an xfail, a retry or a broken gang may yet excuse all that has gone wrong."""
    standing = [
        rules.may_retry or record.expects_failure is not None or rules.gang_is_broken
        for record in records
        if rules.died_badly(record)
    ]
    raised = [each for record in records for each in record.raised]
    forgivable = [rules.may_forgive(each) for each in raised]
    is_doomed = any(
        not ok and not each.lost_peer for each, ok in zip(raised, forgivable, strict=True)
    )
    return all(standing) and not is_doomed and any([*standing, *forgivable])


def patience(
    records: Sequence[RankRecord], waited_for: Sequence[RankRecord], rules: Rules
) -> GracePeriod:
    if _is_only_ending_job(records, rules):
        return GracePeriod.WHOLE
    if may_be_forgiven(records, rules):
        marks = [record.expects_failure for record in waited_for]
        is_covered = all(mark and mark.class_names is None for mark in marks)
        return GracePeriod.EXPECTED if is_covered else GracePeriod.WHOLE
    has_cause = any(
        rules.died_badly(record) or any(map(_is_cause, record.raised)) for record in records
    )
    is_brief = has_cause and not rules.ends_gang and not any(each.failing for each in waited_for)
    return GracePeriod.BRIEF if is_brief else GracePeriod.LONG


def unsettled(
    records: Sequence[RankRecord], waits: Waits, rules: Rules, is_late: bool
) -> list[RankRecord]:
    """The ranks that may yet add to the verdict. Once it `is_late`, unseen waits do not."""
    waiting = waits.by_rank()
    stuck = {rank for rank, wait in waiting.items() if wait.hopeless}
    # Then a knot of their own is news.
    if may_be_forgiven(records, rules) or _is_only_ending_job(records, rules):
        failed = {each.rank for each in records if each.has_failed or each.gone or each.ends_job}
        settled = waits.held_up_by(failed)
    else:
        settled = stuck
    settled = {rank for rank in settled if not _is_about_to_raise(waiting[rank], records)}
    for record in records if is_late else ():
        in_communication = record.reply is not None and record.reply.main.in_communication
        if in_communication and record.rank not in stuck and deadlock.is_idle([record]):
            settled.add(record.rank)
    return [
        record
        for record in records
        if record.is_at_work and (record.failing or record.rank not in settled)
    ]


def _is_cause(raised: Raised) -> bool:
    """A missing file is only the sign of a race, if another rank is about to make it."""
    lacks_file = raised.class_name == "FileNotFoundError" or _MISSING_FILE.search(raised.message)
    return not (raised.lost_peer or lacks_file)


def _is_only_ending_job(records: Sequence[RankRecord], rules: Rules) -> bool:
    has_failed = any(each.has_failed or rules.died_badly(each) for each in records)
    return not has_failed and any(each.ends_job for each in records)


def _is_about_to_raise(wait: Wait, records: Sequence[RankRecord]) -> bool:
    """The neighbours of a dead rank are. Once one has, that tells enough."""
    is_told = any(raised.lost_peer for record in records for raised in record.raised)
    has_lost_peer = any(records[rank].gone for rank in wait.absent)
    return has_lost_peer and not is_told and not wait.call.rules.on_stream
