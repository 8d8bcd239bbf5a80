"""Watches a running step for a deadlock, a mismatch, or a standstill that is neither for sure."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from disttest import _checks
from disttest._diagnosis import deadlock
from disttest._evidence import rows
from disttest._evidence.evidence import Evidence
from disttest._evidence.records import RankRecord, RankState, Rules
from disttest._gang.member import WatchedRank
from disttest._gang.step_records import StepRecords
from disttest._trace.history import CallHistory

# Ranks are probed this often, once none has issued anything for as long.
PROBE_INTERVAL = 0.5
_READ_INTERVAL = 0.2
_NOTICE_AFTER = 5.0
# Matching takes time in proportion to the history, and should take a small share of all time.
_CALLS_MATCHED_A_SECOND = 20_000
_CALLS_CHECKED_A_SECOND = 4_000
_CHECK_INTERVAL = 2.0

Notify = Callable[[Sequence[RankRecord], Sequence[rows.Row]], None]


class DeadlockDetector:
    """The reader of a step's journals, and the sender of its rounds of probes."""

    def __init__(
        self,
        members: Sequence[WatchedRank],
        history: CallHistory,
        step_records: StepRecords,
        rules: Rules,
        notify: Notify,
    ) -> None:
        self._members = members
        self._history = history
        self._step_records = step_records
        self._rules = rules
        self._notify: Notify | None = notify
        self._last_read = self._last_call = self._last_round = 0.0
        self._is_in_round = self._is_failing = False
        self._next_check = _CHECK_INTERVAL

    def read_journals(self, now: float) -> None:
        self._last_read = now
        if self._history.read([member.journal for member in self._members]):
            self._last_call = now

    def finds_gang_stuck(self, now: float) -> bool:
        """To be called a few times a second. True means that no waiting can help any more."""
        if now - self._last_read >= _READ_INTERVAL:
            self.read_journals(now)
        if self._step_records.unanswered:
            return False
        if self._is_in_round:
            self._is_in_round = False
            return self._weigh_replies(now)
        if now - self._last_round >= PROBE_INTERVAL + len(self._history) / _CALLS_MATCHED_A_SECOND:
            is_quiet = now - self._last_call >= PROBE_INTERVAL
            if is_quiet or self._has_mismatch(now) or self._is_failing_a_check(now):
                self._last_round, self._is_in_round = now, True
                self._step_records.probe(self.reachable())
        return False

    def reachable(self) -> list[RankRecord]:
        records = self._step_records.records
        return [each for each in records if each.state not in (RankState.GONE, RankState.FROZEN)]

    def _has_mismatch(self, now: float) -> bool:
        if len(self._history) > _CALLS_MATCHED_A_SECOND * _READ_INTERVAL:
            self._last_round = now
        mismatches = self._history.matching().mismatches
        return any(self._rules.minds(matched.disagreement) for matched in mismatches)

    def _is_failing_a_check(self, now: float) -> bool:
        """The end of the test runs the checks too, so this only keeps a long one from going on."""
        if self._is_failing or (now < self._next_check and not self._has_mismatch(now)):
            return self._is_failing
        evidence = Evidence(self._step_records.records, self._history.matching(), self._rules)
        self._next_check = now + _CHECK_INTERVAL + len(self._history) / _CALLS_CHECKED_A_SECOND
        checks = _checks.all_checks().values() if self._rules.check_collectives else ()
        self._is_failing = any(check.stops_test(evidence) for check in checks if check.stops_test)
        return self._is_failing

    def _weigh_replies(self, now: float) -> bool:
        self.read_journals(now)
        history, records = self._history, self._step_records.records
        evidence = Evidence(records, history.matching(), self._rules)
        if self._is_failing_a_check(now):
            return True
        replies = ((each.reply, history.lengths[each.rank]) for each in self.reachable())
        if not all(reply and reply.journal_length == length for reply, length in replies):
            return False
        if deadlock.is_deadlock(evidence):
            return True
        if self._notify is not None and now - self._last_call >= _NOTICE_AFTER:
            is_up_to_main_thread = any(row.is_busy for row in evidence.rows)
            if evidence.waits.by_rank() and (not is_up_to_main_thread or deadlock.is_idle(records)):
                self._notify(records, evidence.rows)
                self._notify = None
        return False
