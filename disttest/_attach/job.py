"""The members of one default group, from the first one's joining to the verdict on them all."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Sequence

from disttest import _checks, errors
from disttest._attach import mailbox
from disttest._attach.member import AttachedMember
from disttest._checks import mismatch
from disttest._diagnosis import settling
from disttest._diagnosis.failures import exceptions
from disttest._diagnosis.judge import judge
from disttest._diagnosis.verdict import Outcome, Verdict
from disttest._evidence import wording
from disttest._evidence.caught_errors import CaughtErrors
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding, not_checked
from disttest._evidence.records import Halt, RankRecord, RankState, Rules, TimedOut
from disttest._gang.deadlock_detector import DeadlockDetector, Notify
from disttest._gang.step_records import StepRecords
from disttest._platform import processes
from disttest._protocol import events
from disttest._trace.history import CallHistory
from disttest._trace.matching import Matching

# A rank that has got this far without all its peers in sight has some that will never be seen.
_MOST_ENTRIES_KEPT = 1 << 16
# What a rank that has raised gets for its exit handlers, while its peers wait for it.
_EXIT_SECONDS = 60.0
_LAUNCHERS_SIGNALS = (-signal.SIGTERM, processes.UNKNOWN_SIGNAL)
NOT_SEEN_REMEDY = (
    "Start every rank on this host, and pass it the variables PYTHONPATH and DISTTEST_ATTACH "
    "(you may add to PYTHONPATH). For several hosts, use --join-job"
)


class Job:
    """One job. Its calls are matched once all its members have joined."""

    def __init__(
        self, first: mailbox.Join, number: int, rules: Rules, notify: Notify, box: mailbox.Mailbox
    ) -> None:
        self.first = first
        self.number = number
        self.members: dict[int, AttachedMember] = {}
        self._rules = rules
        self._notify = notify
        self.box = box
        self.idle: set[int] = set()
        """The ids of the members that were last seen to wait for a Pool's task."""
        self._history = CallHistory(first.size, _checks.notable)
        self._watch: tuple[StepRecords, DeadlockDetector] | None = None
        self._completed_at = 0.0
        """When the last member joined. The detector counts time from there."""
        self._is_given_up = False
        self._failed_at: float | None = None

    @property
    def is_complete(self) -> bool:
        return self._watch is not None

    @property
    def is_over(self) -> bool:
        """Those of a backend that connects lazily may have left before the others come."""
        has_left = all(member.has_gone for member in self.members.values())
        return has_left and (self.is_complete or self._is_closed)

    @property
    def has_all_answers(self) -> bool:
        return self._watch is None or not self._watch[0].unanswered

    @property
    def _is_closed(self) -> bool:
        lost = (each.has_gone and not each.is_connected for each in self.members.values())
        return self._is_given_up or any(lost)

    def has_room_for(self, join: mailbox.Join) -> bool:
        is_alike = (join.job, join.size) == (self.first.job, self.first.size)
        return is_alike and join.rank not in self.members and not self._is_closed

    def add(self, member: AttachedMember, now: float) -> None:
        self.members[member.join.rank] = member
        if len(self.members) == self.first.size:
            members = [self.members[rank] for rank in range(self.first.size)]
            records = StepRecords(members, self._history, self._rules)
            detector = DeadlockDetector(members, self._history, records, self._rules, self._notify)
            self._watch, self._completed_at = (records, detector), now
            for each in members:
                each.probe(mailbox.Peers(tuple(member.pid for member in members)))

    def read(self, now: float) -> None:
        for rank, member in self.members.items():
            member.read()
            if self._watch is None:
                self._keep_little(member)
                continue
            for event in member.events():
                if isinstance(event, events.ProbeReply):
                    event = self._with_pool_weighed(member.pid, event)
                self._watch[0].note(rank, event, now)

    def is_stuck(self, now: float) -> bool:
        """Whether it is deadlocked, or certain to fail a check."""
        if self._watch is None:
            return False
        records, detector = self._watch
        if self._failed_at is None and settling.is_in_trouble(records.records, self._rules):
            self._failed_at = now
            self.probe()  # Their launcher is about to end the others.
        is_stuck = detector.finds_gang_stuck(now - self._completed_at)
        if self._failed_at is None:
            return is_stuck
        is_leaving = any(each.state is RankState.FAILED for each in records.records)
        is_early = is_leaving and now - self._failed_at < _EXIT_SECONDS
        return is_stuck and not (is_early or self.first.may_restart)

    def probe(self) -> None:
        if self._watch is not None:
            records, detector = self._watch
            records.probe(detector.reachable(), afresh=True)

    def close_records(self) -> None:
        """Whatever happens to the ranks from now on is disttest's doing."""
        if self._watch is not None:
            self._watch[0].is_closed = True
            self._watch[0].killed.update(self.members)

    def verdict(self, now: float, halt: Halt | None = None) -> Verdict | None:
        """On what has happened so far. None for a group that was never made."""
        if self._watch is None:
            cause = self._absence(halt)
            unknown = list(map(RankRecord, range(self.first.size)))
            return Verdict.of(cause, self._rules, unknown) if cause else None
        step_records, detector = self._watch
        detector.read_journals(now - self._completed_at)
        records = [self._copy(record) for record in step_records.records]
        for record in records if halt else ():
            if record.reply and record.reply.task_error:
                record.raised = [*record.raised, record.reply.task_error]
        _excuse_launchers_signals(records)
        rules = self._rules
        if halt is None and not settling.is_in_trouble(records, self._rules):
            for record in (each for each in records if each.finished is None):
                spots = self.members[record.rank].blind_spots
                # It was cut off, or is still running, so a call without a partner shows nothing.
                record.finished = events.Finished(other_threads=True, blind_spots=spots)
                record.reply, rules = None, dataclasses.replace(rules, exits_after_result=False)
        return judge(dataclasses.replace(step_records.evidence(halt), records=records, rules=rules))

    def failed_exit(self, passed: Verdict) -> Verdict | None:
        """The verdict on a job that passed, if a rank's exit code then said otherwise."""
        failed = [
            RankRecord(rank, raised=[events.Raised("call", "SystemExit", str(code), exit.site, 0)])
            for rank, member in sorted(self.members.items())
            if (exit := member.exiting) and (code := member.late_exit_code())
        ]
        if not failed or self.first.may_restart:
            return None
        return dataclasses.replace(passed, outcome=Outcome.FAILED, causes=list(exceptions(failed)))

    def close(self) -> None:
        for member in self.members.values():
            member.close()

    def _with_pool_weighed(self, pid: int, reply: events.ProbeReply) -> events.ProbeReply:
        """An idle worker counts as running, unless its peers have all the pool's open tasks."""
        if reply.main.activity is not events.Activity.WAITS_FOR_TASK:
            self.idle.discard(pid)
            return reply
        self.idle.add(pid)
        busy = {each.pid for each in self.members.values() if each.is_alive} - self.idle
        for wait in self.box.pool_waits():
            is_lasting = pid in wait.workers and wait.timeout >= events.SHORT_TIMEOUT
            if is_lasting and wait.open_tasks <= len(busy & wait.workers):
                return reply
        return dataclasses.replace(reply, main=events.ThreadView(), task_error=None)

    def _copy(self, record: RankRecord) -> RankRecord:
        member, reply = self.members[record.rank], record.reply
        is_current = reply is not None and reply.journal_length == member.journal.length
        stack = member.stack() if member.has_gone and record.finished is None else ""
        return dataclasses.replace(record, reply=reply if is_current else None, stack=stack)

    def _keep_little(self, member: AttachedMember) -> None:
        length = member.journal.length
        self._is_given_up |= max(length, len(member.unread)) > _MOST_ENTRIES_KEPT
        if self._is_given_up:
            member.unread.clear()
            member.journal.read(length, length)  # That frees all before it.

    def _absence(self, halt: Halt | None) -> Finding | None:
        present, site = tuple(sorted(self.members)), self.first.site
        absent = tuple(rank for rank in range(self.first.size) if rank not in present)
        if any(member.is_connected for member in self.members.values()):
            reason = f"its group has {self.first.size} ranks, and disttest never saw "
            return not_checked(
                "the job", present, site, reason + wording.ranks(absent), NOT_SEEN_REMEDY
            )
        if halt is None:
            return None
        is_timeout = isinstance(halt, TimedOut)
        return Finding(
            "OperationTimeout" if is_timeout else "Interrupted",
            absent,
            None,
            f"never came to init_process_group, where {wording.ranks(present)} waited"
            f"{wording.at(site)}",
            advice=("Check that as many ranks are started as the world size says",),
            error=errors.OperationTimeout("init_process_group", None) if is_timeout else None,
        )


def caught_mismatch(passed: Verdict) -> Verdict | None:
    """What the verdict on a job would have been, had its ranks not caught a mismatch's error."""
    evidence = Evidence(passed.records, passed.matching, passed.rules)
    evidence.caught_errors = CaughtErrors(passed.records, Matching(0, []), is_over=False)
    for found in mismatch.CHECK.run(evidence):
        if found.kind not in passed.rules.allowed:
            return passed.with_cause(found)
    return None


def _excuse_launchers_signals(records: Sequence[RankRecord]) -> None:
    """A launcher ends the other ranks after a failure. Some, such as Ray, end them all so."""
    deaths = {each: each.death for each in records if each.death}
    signalled = {each: death for each, death in deaths.items() if death.code in _LAUNCHERS_SIGNALS}
    if not signalled:
        return
    first = min(signalled.values(), key=lambda death: (death.time, death.code))
    raised = [each for record in records for each in record.raised]
    has_other_cause = len(signalled) < len(deaths) or any(not each.lost_peer for each in raised)
    has_had_effect = bool(raised) or any(death.code != first.code for death in signalled.values())
    for record, death in signalled.items():
        if has_other_cause or not has_had_effect or death.code != first.code or record.raised:
            record.death = None
