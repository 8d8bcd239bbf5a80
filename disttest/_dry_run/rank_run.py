"""One rank's whole life in a dry run: its start, the import, the test and its end."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator

from disttest import _checks
from disttest._diagnosis import hangs
from disttest._diagnosis.verdict import Outcome, Verdict
from disttest._dry_run.fork_client import LoneRank
from disttest._dry_run.messages import UNKNOWN_VALUE, InferredShapes, Limitation, Trace, Undecided
from disttest._evidence.records import Halt, Interrupted, RankRecord, Rules, TimedOut
from disttest._frozen import frozen
from disttest._gang.gang import END_TIMEOUT_IF_INTERRUPTED, LEAST_END_TIMEOUT, LEAST_START_TIMEOUT
from disttest._gang.step import TEARDOWN_LIMIT, Stage, Step, StepContext
from disttest._protocol import commands, events
from disttest._trace.history import CallHistory

# What code raises when it is given the stand-in for a received number.
_REFUSALS = ("TypeError", "ValueError", "AttributeError", "RuntimeError")
# pytest and unittest have no class of their own for this.
_NOT_RAISED = re.compile(r"DID NOT RAISE|.* not raised( by \w+)?$")
_ABSENCES = {"FileNotFoundError": Limitation.FILE, "ConnectionRefusedError": Limitation.STORE}


@frozen
class RankPlan:
    """What each rank is told to do."""

    start: commands.Start
    test: commands.RunTest
    rules: Rules
    case_timeout: float


class RankRun:
    """The steps of one rank, each a step of a gang of one. It never waits."""

    def __init__(self, rank: int, member: LoneRank, plan: RankPlan, context: StepContext) -> None:
        self.rank = rank
        self.member = member
        self.is_over = False
        self.record = RankRecord(rank)
        """Of the test, or of the step that kept the rank from it."""
        self.rules = plan.rules
        """Those of that step."""
        self.halt: Halt | None = None
        self.reached_test = False
        self.lacks_test = False
        self.trace: Trace | None = None
        self.shapes: InferredShapes | None = None
        self.undecided: Undecided | None = None
        self.cut_at: int | None = None
        """The position from which the trace does not count."""
        self.verdicts: list[Verdict] = []
        self._plan = plan
        self._context = context
        self._has_given_up_at: float | None = None
        self._raised_before: list[events.Raised] = []
        self._steps = self._life()
        self._step = next(self._steps)

    @property
    def longest_wait(self) -> float:
        return self._step.longest_wait

    def advance(self, is_readable: bool) -> None:
        for event in self.member.events(is_readable):
            if isinstance(event, Trace):
                self.trace = event
            elif isinstance(event, InferredShapes):
                self.shapes = event
            elif isinstance(event, Undecided):
                self.undecided, self._has_given_up_at = event, self._context.clock()
                self._raised_before = [*self.record.raised, *self._step.records[0].raised]
            else:
                self._step.note(0, event)
        self.member.show_output()
        self._step.advance()
        while self._step.stage is Stage.DONE and not self.is_over:
            self._step = next(self._steps, self._step)
            self._step.advance()

    def _life(self) -> Iterator[Step]:
        plan, test = self._plan, self._plan.test.test
        slow = max(plan.case_timeout, LEAST_START_TIMEOUT)
        collect = commands.Collect(test.path, {}, frozenset({test.nodeid}))
        for command, rules in (
            (plan.start, Rules("start-up", slow)),
            (collect, Rules(f"the import of {test.path.name}", slow)),
            (plan.test, plan.rules),
        ):
            self.reached_test, self.rules = command is plan.test, rules
            yield (step := self._begin(command, rules))
            self.record = self._conclude(step)
            if command is collect and (found := self.record.finished) and not self._has_stopped:
                self.lacks_test = not any(test.nodeid in each for each in found.collected.values())
            if self._has_stopped or self.lacks_test:
                break
        if self.member.is_alive:
            yield (step := self._begin(commands.Quit(destroys_group=False), self._last_rules()))
            self._add_ending(self._conclude(step))
        self._close_record()
        self.is_over = True

    @property
    def _has_stopped(self) -> bool:
        return self.undecided is not None or self.verdicts[-1].outcome is not Outcome.PASSED

    def _begin(self, command: object, rules: Rules) -> Step:
        context = dataclasses.replace(self._context, interruption=self._reason_to_stop)
        self.member.send(command)
        return Step([self.member], CallHistory(1, _checks.notable), rules, context)

    def _reason_to_stop(self) -> str | None:
        """A rank that has given up may have threads that wait for the one that did."""
        if self._has_given_up_at is not None and (
            self._context.clock() - self._has_given_up_at > TEARDOWN_LIMIT
        ):
            return "it has given up"
        return None if isinstance(self.halt, Interrupted) else self._context.interruption()

    def _last_rules(self) -> Rules:
        timeout = min(max(self._plan.case_timeout, LEAST_END_TIMEOUT), LEAST_START_TIMEOUT)
        if isinstance(self.halt, Interrupted):
            timeout = END_TIMEOUT_IF_INTERRUPTED
        elif self.verdicts[-1].failed:
            timeout = TEARDOWN_LIMIT
        allowed = self._plan.rules.allowed
        return Rules("shutdown", timeout, allowed=allowed, ends_gang=True, ends_by_exit=True)

    def _conclude(self, step: Step) -> RankRecord:
        record = step.records[0]
        record.stack = self.member.stack() if record.gone else ""
        self.verdicts.append(verdict := step.verdict())
        for cause in verdict.causes if self.halt is None else ():
            if isinstance(cause, hangs.Interruption) and (reason := self._context.interruption()):
                self.halt, self.rules = Interrupted(reason), verdict.rules
            elif isinstance(cause, hangs.Timeout) and self.undecided is None:
                self.halt, self.rules = TimedOut(verdict.rules.timeout), verdict.rules
        return record

    def _add_ending(self, ending: RankRecord) -> None:
        record = self.record
        if not self.verdicts[-1].failed:
            return
        record.stack = ending.stack
        if self.verdicts[-2].failed:
            record.raised_later += ending.raised
            return
        self.rules = self.verdicts[-1].rules
        record.raised += ending.raised
        if ending.death and ending.death.code:
            record.death, record.gone = ending.death, True
        elif not ending.raised:
            record.finished, record.reply = None, ending.reply

    def _close_record(self) -> None:
        record = self.record
        record.rank = self.rank
        self.member.show_output(to_the_end=True)
        record.output = self.member.output()
        if (
            self.undecided is None
            and record.raised
            and (limitation := _limitation_behind(record.raised[0]))
        ):
            raised = record.raised[0]
            self.undecided = Undecided(
                limitation, raised.site, "" if limitation is Limitation.ERROR else raised.class_name
            )
            self.cut_at = raised.position
        if self.undecided is not None and not isinstance(self.halt, Interrupted):
            self.record = RankRecord(
                self.rank,
                raised=self._raised_before,
                expects_failure=record.expects_failure,
                output=record.output,
            )
        elif self.trace is None and record.finished and not record.raised:
            record.finished = None  # Its calls are not known, so it must not pass.


def _limitation_behind(raised: events.Raised) -> Limitation | None:
    """That of which the exception may be the result."""
    if raised.class_name in _REFUSALS and UNKNOWN_VALUE in raised.message:
        return Limitation.VALUE
    if not raised.position:  # Before its first call, a rank cannot count on anything of another's.
        return None
    if raised.class_name in ("Failed", "AssertionError") and _NOT_RAISED.match(raised.message):
        return Limitation.ERROR
    return _ABSENCES.get(raised.class_name)
