"""One command to a gang, from its sending until a verdict can be given.

RUNNING ──────────┬──────────────┬───────────────────────┐
   └─ SETTLING ───┴─ LAST_PROBE ─┴─ DUMPING_STACKS ──────┴─ KILLING ── UNWINDING ── DONE
"""

from __future__ import annotations

import enum
import math
import signal
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from disttest._diagnosis import settling
from disttest._diagnosis.judge import judge
from disttest._diagnosis.settling import GracePeriod
from disttest._diagnosis.verdict import Verdict
from disttest._evidence.records import (
    Deadlocked,
    Halt,
    Interrupted,
    RankRecord,
    RankState,
    Rules,
    TimedOut,
)
from disttest._evidence.waits import Waits
from disttest._frozen import frozen
from disttest._gang.deadlock_detector import PROBE_INTERVAL, DeadlockDetector, Notify
from disttest._gang.member import Member
from disttest._gang.step_records import StepRecords
from disttest._platform import processes
from disttest._protocol import commands, events
from disttest._trace.history import CallHistory

_TICK = 0.25
# Whoever drives a step comes back within a tick, so a longer gap is time spent suspended.
_LONGEST_GAP = 2 * _TICK
_ANSWER_LIMIT = 1.0
_CANCEL_LIMIT = 0.5
TEARDOWN_LIMIT = 5.0
_GRACE = {GracePeriod.BRIEF: 0.5, GracePeriod.LONG: 5.0, GracePeriod.EXPECTED: 30.0}


class Stage(enum.Enum):
    """The state of a step."""

    RUNNING = enum.auto()
    """No rank has failed."""
    SETTLING = enum.auto()
    """One has. The others get time to fail too, or to be found waiting for it."""
    LAST_PROBE = enum.auto()
    """The ranks are asked once more what their threads are doing."""
    DUMPING_STACKS = enum.auto()
    """Those that hang write their stacks, and die of it."""
    KILLING = enum.auto()
    """Those that cannot go on are ended, so that no teardown can meet their calls."""
    UNWINDING = enum.auto()
    """Those that have failed, or were still running, tear their test down."""
    DONE = enum.auto()


class Terminal(Protocol):
    """The terminal, which debuggers borrow in turn."""

    @property
    def in_use(self) -> bool: ...

    def request(self, member: Member) -> None: ...

    def release(self, member: Member) -> None: ...


@frozen
class StepContext:
    """All that a step knows of the world beyond its gang."""

    clock: Callable[[], float]
    interruption: Callable[[], str | None]
    """Why the run must stop, if it must."""
    terminal: Terminal
    notify_stuck: Notify


class Step:
    """A state machine, fed with the ranks' events and a clock. It never waits and does no I/O."""

    def __init__(
        self,
        members: Sequence[Member],
        history: CallHistory,
        rules: Rules,
        context: StepContext,
    ) -> None:
        self.stage = Stage.RUNNING
        self._members = members
        self._history = history
        self._rules = rules
        self._context = context
        self._step_records = StepRecords(members, history, rules)
        self._detector = DeadlockDetector(
            members, history, self._step_records, rules, context.notify_stuck
        )
        self.records = self._step_records.records
        self.halt: Halt | None = None
        self._is_abandoned = False
        self._last_reading = context.clock()
        self._now = 0.0
        """The step's own time, which stands still under a debugger and under Ctrl-Z."""
        self._stage_began = 0.0
        self._next_probe = 0.0
        self._patience_for_killed = -math.inf
        self._cancelled: list[RankRecord] = []

    @property
    def longest_wait(self) -> float:
        """The seconds within which `advance` must be called again, events or not."""
        if self._context.terminal.in_use:
            return _TICK
        due = self._next_probe if self.stage is Stage.SETTLING else self._rules.deadline
        return min(_TICK, due - self._now) if due > self._now else _TICK

    def note(self, rank: int, event: object) -> None:
        self._read_clock()
        member = self._members[rank]
        if isinstance(event, events.WantsTerminal):
            self._context.terminal.request(member)
        elif isinstance(event, events.ReleasedTerminal | events.Exited | events.Lost):
            self._context.terminal.release(member)
        self._step_records.note(rank, event, self._now)

    def advance(self) -> None:
        """Goes through as many stages as the events so far, and the time, allow."""
        self._read_clock()
        while self.stage is not Stage.DONE and (stage := self._next_stage()) is not None:
            self.stage, self._stage_began = stage, self._now
            self._enter(stage)

    def abandon(self) -> None:
        """Takes the ranks out of a step that has failed for a reason which they cannot see."""
        self._is_abandoned = True

    def verdict(self) -> Verdict:
        return judge(self._step_records.evidence(self.halt))

    def _next_stage(self) -> Stage | None:
        match self.stage:
            case Stage.RUNNING | Stage.SETTLING if reason := self._context.interruption():
                return self._halt_with(Interrupted(reason))
            case Stage.RUNNING | Stage.SETTLING if any(record.lost for record in self.records):
                return Stage.LAST_PROBE
            case Stage.RUNNING | Stage.SETTLING if self._is_abandoned:
                return Stage.LAST_PROBE
            case Stage.RUNNING | Stage.SETTLING if self._context.terminal.in_use:
                return None
            case Stage.RUNNING:
                return self._while_running()
            case Stage.SETTLING:
                return self._while_settling()
            case Stage.LAST_PROBE:
                return self._while_probing()
            case Stage.DUMPING_STACKS:
                return Stage.KILLING if self._killed_are_gone(_ANSWER_LIMIT) else None
            case Stage.KILLING:
                return Stage.UNWINDING if self._killed_are_gone(TEARDOWN_LIMIT) else None
        return self._while_unwinding()

    def _enter(self, stage: Stage) -> None:
        match stage:
            case Stage.SETTLING:
                for record in self.records:
                    record.reply = record.earlier_reply = None
            case Stage.LAST_PROBE:
                self._probe_for_the_last_time()
            case Stage.DUMPING_STACKS:
                stuck = self._close_records()
                self._signal(stuck, commands.STACK_SIGNAL, signal.SIGCONT)
            case Stage.KILLING:
                if not self._step_records.is_closed:
                    self._close_records()
                self._signal(self._killed(), signal.SIGKILL)
            case Stage.UNWINDING:
                for record in self._unfinished_survivors():
                    self._members[record.rank].send(commands.Proceed())
                for record in self._cancelled:
                    self._members[record.rank].probe(commands.Cancel())

    def _halt_with(self, halt: Halt) -> Stage:
        self.halt = halt
        return Stage.KILLING if isinstance(halt, Deadlocked) else Stage.LAST_PROBE

    def _while_running(self) -> Stage | None:
        if settling.is_in_trouble(self.records, self._rules):
            return Stage.SETTLING
        if not any(record.is_at_work for record in self.records):
            self._detector.read_journals(self._now)
            has_threads = any(
                each.finished and each.finished.other_threads for each in self.records
            )
            # Such a thread may yet make the missing call.
            is_open = has_threads and self._history.matching().incomplete
            return Stage.LAST_PROBE if is_open else Stage.KILLING
        if self._now >= self._rules.deadline:
            return self._halt_with(TimedOut(self._rules.timeout))
        return self._halt_with(Deadlocked()) if self._detector.finds_gang_stuck(self._now) else None

    def _while_settling(self) -> Stage | None:
        records, rules, spent = self.records, self._rules, self._time_in_stage
        self._detector.read_journals(self._now)
        waits = Waits(records, self._history.matching(), Rules())
        unsettled = settling.unsettled(records, waits, rules, spent > _GRACE[GracePeriod.LONG])
        if not unsettled:
            return Stage.KILLING
        patience = settling.patience(records, unsettled, rules)
        is_overdue = self._now >= rules.deadline
        if patience is GracePeriod.WHOLE and is_overdue:
            return self._halt_with(TimedOut(rules.timeout))
        if patience is not GracePeriod.WHOLE and (
            spent > _GRACE[patience] or (is_overdue and spent > _GRACE[GracePeriod.LONG])
        ):
            return Stage.KILLING
        if spent < PROBE_INTERVAL:  # Most ranks are found waiting within milliseconds.
            if self._now >= self._next_probe:
                self._next_probe = self._now + max(0.005, spent / 4)
                self._step_records.probe(unsettled)
        elif self._detector.finds_gang_stuck(self._now) and patience is not GracePeriod.LONG:
            return self._halt_with(Deadlocked())
        return None

    def _probe_for_the_last_time(self) -> None:
        if isinstance(self.halt, Interrupted):
            self._excuse_stop_signals()
        reachable = self._detector.reachable()
        for record in reachable:
            record.stopped_by_signal = self._members[record.rank].is_stopped()
        self._step_records.probe(
            [each for each in reachable if not each.stopped_by_signal], afresh=True
        )

    def _while_probing(self) -> Stage | None:
        silent = [each for each in self.records if each.rank in self._step_records.unanswered]
        if self._time_in_stage < _ANSWER_LIMIT and not all(
            each.stopped_by_signal for each in silent
        ):
            return None
        for record in self._detector.reachable():
            record.unresponsive = record.stopped_by_signal or record in silent
            if record.unresponsive:
                record.reply = None
        return Stage.KILLING if self.halt is None else Stage.DUMPING_STACKS

    def _excuse_stop_signals(self) -> None:
        """The signal that interrupted the controller went to its whole group."""
        for record in self.records:
            if record.death and -record.death.code in processes.STOP_SIGNALS:
                record.death = None

    def _close_records(self) -> list[RankRecord]:
        """Stops the ranks that cannot go on, and returns them."""
        self._detector.read_journals(self._now)
        self._step_records.is_closed = True
        left = [each for each in self.records if each.is_at_work or each.state is RankState.FROZEN]
        if self.stage is Stage.KILLING and not self._rules.ends_gang:
            self._cancelled = list(filter(_can_be_cancelled, left))
        stuck = [record for record in left if record not in self._cancelled]
        self._step_records.killed.update(record.rank for record in stuck)
        self._signal(stuck, signal.SIGSTOP)  # All first, or one's death would move the others on.
        return stuck

    def _while_unwinding(self) -> Stage | None:
        spent, step_records = self._time_in_stage, self._step_records
        for record in self._unfinished_survivors():
            is_deaf = record in self._cancelled and record.rank not in step_records.unwinding
            if (is_deaf and spent > _CANCEL_LIMIT) or self._has_had_its_time(record):
                record.hung_in_teardown = not is_deaf
                step_records.killed.add(record.rank)
                self._signal([record], signal.SIGKILL)
                self._patience_for_killed = spent + TEARDOWN_LIMIT
        if not (unfinished := self._unfinished_survivors()):
            # Or the next step would take a death of our own making for news.
            return Stage.DONE if self._killed_are_gone(self._patience_for_killed) else None
        if spent >= PROBE_INTERVAL and self._now >= self._next_probe:
            self._next_probe = self._now + PROBE_INTERVAL
            step_records.probe(unfinished)
        return None

    def _has_had_its_time(self, record: RankRecord) -> bool:
        if self._context.interruption():
            return self._time_in_stage > _ANSWER_LIMIT
        if self._time_in_stage <= TEARDOWN_LIMIT:
            return False
        is_waiting = record.reply_later is not None and record.reply_later.main.in_communication
        is_forgivable = self.halt is None and settling.may_be_forgiven(self.records, self._rules)
        return is_waiting or not is_forgivable or self._now >= self._rules.deadline

    def _unfinished_survivors(self) -> list[RankRecord]:
        return [
            record
            for record in self.records
            if not record.gone
            and record.rank not in self._step_records.killed
            and (record.result is None or self._rules.ends_by_exit)
        ]

    def _killed(self) -> list[RankRecord]:
        return [each for each in self.records if each.rank in self._step_records.killed]

    def _killed_are_gone(self, limit: float) -> bool:
        return all(record.gone for record in self._killed()) or self._time_in_stage > limit

    def _signal(self, records: Iterable[RankRecord], *numbers: int) -> None:
        living = [self._members[record.rank] for record in records if not record.gone]
        for number in numbers:
            for member in living:
                member.signal(number)

    @property
    def _time_in_stage(self) -> float:
        return self._now - self._stage_began

    def _read_clock(self) -> None:
        reading = self._context.clock()
        if not self._context.terminal.in_use or self._context.interruption():
            self._now += min(reading - self._last_reading, _LONGEST_GAP)
        self._last_reading = reading


def _can_be_cancelled(record: RankRecord) -> bool:
    """Only a rank that is in Python can take an exception."""
    if not record.is_at_work or record.failing or record.reply is None:
        return False
    main = record.reply.main
    return main.activity is events.Activity.RUNNING and not main.in_communication
