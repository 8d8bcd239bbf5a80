"""Watches a running step for a deadlock, a mismatch, or a standstill that is neither for sure."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from disttest._diagnosis import deadlock
from disttest._diagnosis.findings import nccl
from disttest._evidence import rows
from disttest._evidence.records import RankRecord, RankState, Rules
from disttest._evidence.waits import Waits
from disttest._gang.member import Member
from disttest._gang.step_records import StepRecords
from disttest._trace.history import CallHistory

# Ranks are probed this often, once none has issued anything for as long.
PROBE_INTERVAL = 0.5
_READ_INTERVAL = 0.2
_NOTICE_AFTER = 5.0
# Matching takes time in proportion to the history, and should take a small share of all time.
_CALLS_MATCHED_A_SECOND = 20_000
_CALLS_PLAYED_A_SECOND = 4_000
_PLAY_INTERVAL = 2.0

Notify = Callable[[Sequence[RankRecord], Sequence[rows.Row]], None]


class DeadlockDetector:
    """The reader of a step's journals, and the sender of its rounds of probes."""

    def __init__(
        self,
        members: Sequence[Member],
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
        self._is_in_round = self._breaks_nccl_rule = False
        self._next_play = _PLAY_INTERVAL

    def read_journals(self, now: float) -> None:
        news = [self._history.read(rank, each.journal) for rank, each in enumerate(self._members)]
        self._last_read = now
        if any(news):
            self._last_call = now
            self._history.forget_settled()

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
            if is_quiet or self._has_mismatch(now):
                self._last_round, self._is_in_round = now, True
                self._step_records.probe(self.reachable())
        return False

    def reachable(self) -> list[RankRecord]:
        records = self._step_records.records
        return [each for each in records if each.state not in (RankState.GONE, RankState.FROZEN)]

    def _has_mismatch(self, now: float) -> bool:
        if len(self._history) > _CALLS_MATCHED_A_SECOND * _READ_INTERVAL:
            self._last_round = now
        if not self._rules.check_collectives:
            return False
        return self._history.matching().mismatch is not None or self._may_hang_on_nccl(now)

    def _may_hang_on_nccl(self, now: float) -> bool:
        """The end of the test finds that too, so this need only keep a long one from running on."""
        if now >= self._next_play and self._rules.check_collectives:
            self._next_play = now + _PLAY_INTERVAL + len(self._history) / _CALLS_PLAYED_A_SECOND
            records, matching = self._step_records.records, self._history.matching()
            self._breaks_nccl_rule = nccl.may_hang(records, matching, is_over=False) is not None
        return self._breaks_nccl_rule

    def _weigh_replies(self, now: float) -> bool:
        self.read_journals(now)
        history, records, rules = self._history, self._step_records.records, self._rules
        if history.has_gaps:
            return False
        matching = history.matching()
        if deadlock.is_certain_mismatch(records, matching, rules) or self._may_hang_on_nccl(now):
            return True
        replies = ((each.reply, history.lengths[each.rank]) for each in self.reachable())
        if not all(reply and reply.journal_length == length for reply, length in replies):
            return False
        if deadlock.is_deadlock(records, matching, rules):
            return True
        if self._notify is not None and now - self._last_call >= _NOTICE_AFTER:
            waiting = Waits(records, matching, rules.check_collectives).by_rank()
            table = rows.of_ranks(records, waiting)
            is_up_to_main_thread = any(row.is_busy for row in table)
            if waiting and (not is_up_to_main_thread or deadlock.is_idle(records)):
                self._notify(records, table)
                self._notify = None
        return False
