"""Which of the jobs' failures fail the test or the command that started them."""

from __future__ import annotations

import collections
import dataclasses
import shlex
from collections.abc import Iterator

from disttest._attach import mailbox
from disttest._attach.job import NOT_SEEN_REMEDY, Job, caught_mismatch
from disttest._diagnosis import failures, hangs, xfail
from disttest._diagnosis.verdict import Verdict
from disttest._evidence.finding import NOT_CHECKED, Finding, not_checked

_MOST_KEPT = 8
_LONGEST_COMMAND = 200
_RANKS_OWN = failures.Exceptions | failures.Died | hangs.LateArrival | hangs.Interruption
# What a launcher raises when a rank has failed.
_LAUNCHERS_ERRORS = (
    *("CalledProcessError", "ChildFailedError"),
    *("ProcessExitedException", "ProcessRaisedException"),
)
_SURVIVED = (
    "The command exited with 0 all the same. If it is meant to survive this, pass "
    f"--allow {NOT_CHECKED}."
)
_CAUGHT = "The ranks caught this call's error, so the command may have failed for another reason."


@dataclasses.dataclass
class _Failure:
    """The failed verdict on one job."""

    job: Job
    verdict: Verdict
    is_halted: bool
    is_restarted: bool = False

    @property
    def is_finding(self) -> bool:
        """A rank's own failure is not one: whoever started the rank may have expected it."""
        if isinstance(self.verdict.causes[0], failures.LeftEarly):
            return not self.job.first.may_restart  # Its exit code may not have been seen.
        return any(
            not isinstance(cause, _RANKS_OWN)
            and cause.kind not in (NOT_CHECKED, "CommunicationError", "Interrupted")
            for cause in self.verdict.causes
        )

    @property
    def unchecked(self) -> list[Finding]:
        causes = (*self.verdict.causes, *self.verdict.not_checked)
        return [each for each in causes if each.kind == NOT_CHECKED]

    @property
    def is_unhandled(self) -> bool:
        members = self.job.members.values()
        return self.has_unread_exit_code or any(member.is_unhandled for member in members)

    @property
    def has_unread_exit_code(self) -> bool:
        """One that is read stands for all, since a launcher stops at the first failure."""
        members = self.job.members.values()
        is_read = (self.job.box.was_exit_code_read(member.pid) for member in members)
        return any(member.has_exit_code for member in members) and not any(is_read)

    @property
    def is_ranks_own(self) -> bool:
        return not self.is_finding and self.verdict.causes[0].kind != NOT_CHECKED


class Results:
    """The verdicts on the jobs of one step."""

    def __init__(self) -> None:
        self.sizes: collections.Counter[int] = collections.Counter()
        """How many jobs of each size have started."""
        self.unchecked: list[Finding] = []
        """What could not be watched, outside any job."""
        self.is_halted = False
        self._failures: dict[Job, _Failure] = {}
        self._caught: _Failure | None = None
        """The last mismatch whose error was caught, as it is when each rank runs pytest."""
        self._exited: _Failure | None = None
        """The last job whose only fault is an exit code, which says little of the cause."""
        self._warnings: dict[object, Finding] = {}
        self._allowed: dict[object, Finding] = {}

    def note_start(self, join: mailbox.Join) -> int:
        """Returns the job's number."""
        for job, failure in list(self._failures.items()):
            is_restart = job.first.may_restart and job.first.argv == join.argv
            failure.is_restarted |= is_restart and failure.is_ranks_own
            if failure.is_restarted and not failure.unchecked:
                del self._failures[job]
        self.sizes[join.size] += 1
        return self.sizes.total()

    def add(self, job: Job, verdict: Verdict | None, is_halted: bool = False) -> None:
        self.is_halted |= is_halted
        if verdict is None:
            return
        self._warnings |= {(each.site, each.summary): each for each in verdict.warnings}
        self._allowed |= {(each.site, each.kind): each for each in verdict.allowed}
        if not verdict.failed:
            if caught := caught_mismatch(verdict):
                self._caught = _Failure(job, caught, is_halted)
            if exited := job.failed_exit(verdict):
                self._exited = _Failure(job, exited, is_halted)
            return
        failure = _Failure(job, verdict, is_halted)
        # An earlier verdict is that of an interruption. It stays if this failure came of it.
        is_news = failure.is_finding or failure.unchecked or failure.is_unhandled
        if job not in self._failures or (is_news and verdict.causes[0].kind != "KeyboardInterrupt"):
            self._failures[job] = failure
        self._drop_surplus()

    def joined_with(self, starter: Verdict, is_command: bool) -> Verdict:
        """`starter` is the verdict on the test or the command itself."""
        verdict = self._first_cause(starter, is_command)
        allowed = [*starter.allowed, *self._allowed.values()]
        unchecked: list[Finding] = []
        for each in self._unchecked(is_command):
            (allowed if NOT_CHECKED in starter.rules.allowed else unchecked).append(each)
        if unchecked and (not verdict.failed or verdict.xfail_reason is not None):
            verdict = Verdict.of(unchecked.pop(0), verdict.rules, verdict.records)
        warnings = [*starter.warnings, *self._warnings.values()]
        return dataclasses.replace(
            verdict, allowed=allowed, not_checked=unchecked, warnings=warnings
        )

    def _drop_surplus(self) -> None:
        """Keeps the first few and the last of each sort, so that no sort pushes out another."""
        sorts: dict[object, list[Job]] = collections.defaultdict(list)
        for job, each in self._failures.items():
            if not each.has_unread_exit_code:  # Its parent may yet come to that.
                sorts[each.is_finding, each.is_unhandled, bool(each.unchecked)].append(job)
        for alike in sorts.values():
            for job in alike[_MOST_KEPT:-1]:
                del self._failures[job]

    def _first_cause(self, starter: Verdict, is_command: bool) -> Verdict:
        counting = [
            each for each in self._failures.values() if self._counts(each, starter, is_command)
        ]
        has_exited = is_command and starter.failed and starter.causes[0].kind == "ProcessFailure"
        if not counting and has_exited and self._caught:
            counting = [self._caught]
        is_ignored = is_command and not starter.failed and NOT_CHECKED not in starter.rules.allowed
        if not counting and (has_exited or is_ignored) and self._exited:
            counting = [self._exited]
        if not counting:
            return starter
        (first, *others), verdict = counting, counting[0].verdict
        notes = self._label(first.job) + [_CAUGHT] * (first is self._caught)
        notes += [] if starter.failed or first.is_finding or self.is_halted else [_SURVIVED]
        causes = [_with_details(verdict.causes[0], notes), *verdict.causes[1:]]
        causes += (_with_details(each.verdict.causes[0], self._label(each.job)) for each in others)
        own = [] if self.is_halted else list(_as_seen_from_jobs(starter, is_command))
        verdict = dataclasses.replace(verdict, causes=causes, starter=starter.records[0])
        is_covered = starter.xfail_reason is not None or all(each.is_consequence for each in own)
        if is_covered and not others and (mark := starter.records[0].expects_failure):
            for record in verdict.records:
                record.expects_failure = mark
            found = [each for each in causes if not isinstance(each, _RANKS_OWN)]
            verdict = xfail.apply(verdict, found)
        return dataclasses.replace(verdict, causes=[*verdict.causes, *own])

    def _counts(self, failure: _Failure, starter: Verdict, is_command: bool) -> bool:
        if not failure.is_ranks_own or failure.is_restarted:
            return failure.is_finding
        is_unhandled = failure.is_unhandled
        if self.is_halted:
            return failure.is_halted or is_unhandled
        if starter.failed:
            is_last = failure.job.number == self.sizes.total()
            return starter.xfail_reason is None and (is_last or (is_command and is_unhandled))
        return is_command and is_unhandled and NOT_CHECKED not in starter.rules.allowed

    def _unchecked(self, is_command: bool) -> Iterator[Finding]:
        for failure in self._failures.values():
            yield from failure.unchecked
        yield from self.unchecked
        if is_command and not (self.sizes or self.unchecked):
            reason = "none of its processes was seen to join a process group"
            yield not_checked("the command", (), None, reason, NOT_SEEN_REMEDY)

    def _label(self, job: Job) -> list[str]:
        if self.sizes.total() < 2:
            return []
        command = shlex.join(job.first.argv)[:_LONGEST_COMMAND]
        return [f"This was job {job.number} of {self.sizes.total()}: {command}"]


def _with_details(cause: Finding, lines: list[str]) -> Finding:
    return dataclasses.replace(cause, details=[*cause.details, *lines])


def _as_seen_from_jobs(starter: Verdict, is_command: bool) -> Iterator[Finding]:
    """The starter's own causes, which are on no rank of a job."""
    for cause in starter.causes:
        if not isinstance(cause, failures.UnexpectedPass):
            follows = is_command or cause.is_consequence or cause.kind in _LAUNCHERS_ERRORS
            yield dataclasses.replace(cause, ranks=(), is_consequence=follows)
