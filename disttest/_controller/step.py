"""Sends one command to a gang, and watches the ranks until a verdict can be given."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
from collections.abc import Callable, Sequence
from time import monotonic  # By name, or an ordinary test's mock would get the call.

import pytest

from disttest._controller.gang import Gang
from disttest._controller.interrupts import Interrupts
from disttest._controller.terminal import TerminalQueue
from disttest._diagnosis import deadlock
from disttest._diagnosis.records import (
    Deadlocked,
    Death,
    Halt,
    Interrupted,
    RankRecord,
    Rules,
    TimedOut,
)
from disttest._diagnosis.verdict import Verdict, judge
from disttest._platform import processes
from disttest._protocol import commands, events

_TICK = 0.25
# Ranks are looked at this often, once none has issued anything for as long.
_LOOK_INTERVAL = 0.5
# After a failure, how long a rank that is still running gets to fail in the same way.
_GRACE = 0.5
# The same while the only failure so far is a lost connection, or a traceback is on its way.
_LONG_GRACE = 5.0
# And while all failures so far are expected, since an xfail must not hide another rank's error.
_XFAIL_GRACE = 30.0
_ANSWER_LIMIT = 1.0
_TEARDOWN_LIMIT = 5.0


class Step:
    def __init__(
        self, gang: Gang, rules: Rules, interrupts: Interrupts, terminal: TerminalQueue
    ) -> None:
        self._gang = gang
        self._rules = rules
        self._interrupts = interrupts
        self._terminal = terminal
        self._records = [
            RankRecord(rank, gone=not member.alive) for rank, member in enumerate(gang.members)
        ]
        self._decided = False
        """From then on, whatever happens to a rank is a consequence."""
        self._victims: set[int] = set()
        self._failed_at: dict[int, float] = {}
        self._unanswered: set[int] = set()
        self._earlier_sights: list[events.ProbeReply | None] | None = None
        self._next_look = monotonic() + _LOOK_INTERVAL

    def run(self, command_for: Callable[[int], object]) -> Verdict:
        gang = self._gang
        for rank, member in enumerate(gang.members):
            member.channel.send(command_for(rank))
        try:
            halt = self._watch()
        except pytest.fail.Exception:  # pytest-timeout's alarm
            halt = TimedOut(self._rules.timeout)
        is_failure = halt is not None or self._is_in_trouble()
        if isinstance(halt, TimedOut | Interrupted):
            self._take_last_look(halt)
        gang.read_journals()
        matching = gang.history.matching() if is_failure else gang.history.discrepancies()
        self._decided = True
        self._stop_unfinished(with_stacks=isinstance(halt, TimedOut | Interrupted))
        if is_failure:
            self._let_survivors_tear_down()
        self._read_files()
        rules = self._rules
        if gang.history.has_gaps:
            rules = dataclasses.replace(rules, check_collectives=False)
        gang.history.start_over()
        verdict = judge(self._records, matching, rules, halt)
        if verdict.outcome == "failed" and not is_failure:
            self._let_survivors_tear_down()
            return judge(self._records, matching, rules, halt)  # Teardown may undo an xfail.
        return verdict

    def _watch(self) -> Halt | None:
        deadline = monotonic() + self._rules.timeout
        while self._interrupts.reason is None:
            if self._terminal.in_use:
                paused = monotonic()
                self._pump(_TICK)
                deadline += monotonic() - paused
            elif self._is_in_trouble():
                self._await_other_failures(deadline)
                if not self._terminal.in_use and self._interrupts.reason is None:
                    return None
            elif all(map(self._is_done, self._records)):
                return None
            elif monotonic() >= deadline:
                return TimedOut(self._rules.timeout)
            elif self._looks_deadlocked():
                return Deadlocked()
            else:
                self._pump(min(_TICK, deadline - monotonic()))
        return Interrupted(self._interrupts.reason)

    def _is_done(self, record: RankRecord) -> bool:
        return record.gone or record.finished is not None or record.frozen_on_purpose

    def _is_in_trouble(self) -> bool:
        return any(record.has_failed or self._died_badly(record) for record in self._records)

    def _died_badly(self, record: RankRecord) -> bool:
        if record.death is None or record.killed_on_purpose:
            return False
        return not self._rules.allows_exit(record.death.code)

    def _looks_deadlocked(self) -> bool:
        now = monotonic()
        if self._earlier_sights is not None and not self._unanswered:
            earlier, self._earlier_sights = self._earlier_sights, None
            self._next_look = now + _LOOK_INTERVAL
            history = self._gang.history
            if self._gang.read_journals() or history.has_gaps:
                return False
            return deadlock.is_deadlock(self._records, earlier, history.matching(), self._rules)
        if now >= self._next_look and self._earlier_sights is None:
            if self._gang.read_journals():
                self._next_look = now + _LOOK_INTERVAL
                return False
            self._earlier_sights = [record.sight for record in self._records]
            self._look([r for r in self._records if not (r.gone or r.frozen_on_purpose)])
        return False

    def _await_other_failures(self, deadline: float) -> None:
        """So that equal failures are folded, and a lost connection is traced to its cause."""
        start = monotonic()
        for record in self._records:
            record.sight = None
        while self._interrupts.reason is None and not self._terminal.in_use:
            self._gang.read_journals()
            waits = deadlock.waits(self._records, self._gang.history.matching(), True)
            unsettled = [
                record
                for record in self._records
                if not (self._is_done(record) or record.has_failed)
                and (record.failing or not self._is_stuck(waits.get(record.rank)))
            ]
            if not unsettled or monotonic() - start > self._grace(unsettled, deadline - start):
                return
            self._look(unsettled)
            self._pump_until(lambda: not self._unanswered, _TICK)
            if any(not (record.sight and record.sight.waits_for) for record in unsettled):
                self._pump(0.01)

    def _grace(self, unsettled: Sequence[RankRecord], until_deadline: float) -> float:
        expected = [r.expects_failure is not None for r in self._records if self._died_badly(r)]
        for record in self._records:
            expected += [e.xfail_reason is not None for e in record.raised if not e.lost_peer]
        if expected and all(expected):
            return max(_LONG_GRACE, min(_XFAIL_GRACE, until_deadline))
        is_brief = expected and not any(record.failing for record in unsettled)
        return _GRACE if is_brief else _LONG_GRACE

    def _is_stuck(self, wait: deadlock.Wait | None) -> bool:
        if wait is None or not wait.hopeless:
            return False
        # The neighbours of a dead rank are about to raise. Once one has, that tells enough.
        is_told = any(raised.lost_peer for record in self._records for raised in record.raised)
        return (
            wait.call.on_stream
            or is_told
            or not any(self._records[rank].gone for rank in wait.absent)
        )

    def _take_last_look(self, halt: TimedOut | Interrupted) -> None:
        if isinstance(halt, Interrupted):
            for record in self._records:  # The same signal went to the whole group.
                if record.death and -record.death.code in processes.STOP_SIGNALS:
                    record.death = None
        running = [record for record in self._records if not self._is_done(record)]
        for record in running:
            record.stopped_by_signal = processes.state_of(self._pid(record)) in ("T", "t")
        self._look([record for record in running if not record.stopped_by_signal])
        stopped = {record.rank for record in running if record.stopped_by_signal}
        self._pump_until(lambda: self._unanswered <= stopped, _ANSWER_LIMIT)
        for record in running:
            record.unresponsive = record.rank in self._unanswered or record.stopped_by_signal
            if record.unresponsive:
                record.sight = None

    def _stop_unfinished(self, with_stacks: bool) -> None:
        victims = [r for r in self._records if not (r.gone or r.finished or r.has_failed)]
        if not victims:
            return
        ranks = [record.rank for record in victims]
        self._victims.update(ranks)
        # Stop all first, or the death of one would move the others on.
        self._gang.signal(ranks, signal.SIGSTOP)
        if with_stacks:
            self._gang.signal(ranks, commands.STACK_SIGNAL)
            self._gang.signal(ranks, signal.SIGCONT)
            self._pump_until(lambda: all(record.gone for record in victims), _ANSWER_LIMIT)
        self._gang.signal(ranks, signal.SIGKILL)
        self._pump_until(lambda: all(record.gone for record in victims), _TEARDOWN_LIMIT)

    def _let_survivors_tear_down(self) -> None:
        survivors = [record for record in self._records if not record.gone]
        for record in survivors:
            for command in (commands.Proceed(), commands.TearDown()):
                self._gang.members[record.rank].channel.send(command)

        def has_torn_down(record: RankRecord) -> bool:
            return record.gone or len(record.finished_later) >= (1 if record.finished else 2)

        limit = _ANSWER_LIMIT if self._interrupts.reason else _TEARDOWN_LIMIT
        self._pump_until(lambda: all(map(has_torn_down, survivors)), limit)

    def _read_files(self) -> None:
        for record, member in zip(self._records, self._gang.members, strict=True):
            member.output.show_live(to_the_end=True)
            record.output, record.log_span = member.output.peek()
            if record.gone:
                with contextlib.suppress(OSError):
                    record.stack = member.files.stack.read_text("utf-8", "replace")

    def _pid(self, record: RankRecord) -> int:
        return self._gang.members[record.rank].pid

    def _look(self, records: Sequence[RankRecord]) -> None:
        for record in records:
            if record.rank not in self._unanswered:
                self._unanswered.add(record.rank)
                self._gang.members[record.rank].probe.send(commands.Probe())

    def _pump_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = monotonic() + seconds
        while not condition() and (left := deadline - monotonic()) > 0:
            self._pump(left)

    def _pump(self, seconds: float) -> None:
        for rank, event in self._gang.events(seconds):
            self._note(self._records[rank], event)

    def _note(self, record: RankRecord, event: object) -> None:
        channel = self._gang.members[record.rank].channel
        match event:
            case events.Exited(code=code):
                record.gone = True
                self._unanswered.discard(record.rank)
                self._terminal.release(channel)
                is_due = self._rules.exits_after_result and record.finished and code == 0
                if not self._decided and not is_due:
                    record.death = Death(code, monotonic())
                elif self._decided and record.rank not in self._victims:
                    record.exit_code_later = code
            case events.WantsTerminal():
                self._terminal.request(channel)
            case events.ReleasedTerminal():
                self._terminal.release(channel)
            case events.Finished() if self._decided:
                record.finished_later.append(event)
            case events.Raised() if self._decided:
                record.raised_later.append(event)
            case _ if self._decided:
                pass
            case events.Finished():
                record.finished = event
            case events.Failing():
                record.failing = True
                self._failed_at[record.rank] = monotonic()
            case events.Raised():
                record.failing = False
                moment = self._failed_at.pop(record.rank, monotonic())
                record.raised.append(dataclasses.replace(event, time=moment))
            case events.Skipped():
                record.skipped = record.skipped or event
            case events.ExpectsFailure():
                record.expects_failure = event
            case events.FaultPlanned(fault):
                record.planned.append(fault)
            case events.FaultFired(fault):
                record.fired.append(fault)
            case events.ProbeReply() if record.rank in self._unanswered:
                self._unanswered.remove(record.rank)
                record.sight = dataclasses.replace(event, time=monotonic())
