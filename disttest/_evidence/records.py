"""What is known of each rank during one step, and how the step ended."""

from __future__ import annotations

import dataclasses
import enum
import signal
from collections.abc import Callable
from typing import Any

from disttest._config.process_context import SKEW_SECONDS
from disttest._frozen import frozen
from disttest._protocol import events
from disttest._protocol.events import FaultKind, Origin
from disttest._protocol.places import Node
from disttest._trace.matching import Aspect
from disttest._trace.order import Event


@frozen
class Death:
    """The end of a rank's process, where the controller did not bring it about."""

    code: int
    """Negative for a signal."""
    time: float


class RankState(enum.Enum):
    """How far a rank has come in a step."""

    RUNNING = enum.auto()
    FAILED = enum.auto()
    """It has raised, and waits for leave to tear down."""
    FINISHED = enum.auto()
    FROZEN = enum.auto()
    """By an injected fault."""
    GONE = enum.auto()


@dataclasses.dataclass(eq=False)
class RankRecord:
    """All that one rank said and did in one step."""

    rank: int
    takes_part: bool = True
    """False if it had gone before the step began. An earlier verdict has dealt with that."""
    finished: events.Finished | None = None
    failing: bool = False
    """It is rendering a traceback."""
    raised: list[events.Raised] = dataclasses.field(default_factory=list)
    raised_later: list[events.Raised] = dataclasses.field(default_factory=list)
    """After the controller began to stop the gang."""
    finished_later: events.Finished | None = None
    exit_code_later: int | None = None
    reply_later: events.ProbeReply | None = None
    hung_in_teardown: bool = False
    skipped: events.Skipped | None = None
    death: Death | None = None
    gone: bool = False
    """Its process has ended, for whatever reason."""
    lost: str | None = None
    """Why its host can no longer be reached."""
    expects_failure: events.ExpectsFailure | None = None
    planned: list[events.Fault] = dataclasses.field(default_factory=list)
    fired: list[events.Fault] = dataclasses.field(default_factory=list)
    observed: list[events.Observed] = dataclasses.field(default_factory=list)
    marks: list[Event] = dataclasses.field(default_factory=list)
    drew_unseeded: bool = False
    is_undecided: bool = False
    """In a dry run, it is not known how it would go on."""
    reply: events.ProbeReply | None = None
    earlier_reply: events.ProbeReply | None = None
    unresponsive: bool = False
    stopped_by_signal: bool = False
    stack: str = ""
    output: str = ""
    """Shortened if huge."""
    log: bytes | None = None
    """The output as it was written. Read only if the step failed."""

    @property
    def state(self) -> RankState:
        if self.gone:
            return RankState.GONE
        if self.has_failed:
            return RankState.FAILED
        if self.finished:
            return RankState.FINISHED
        return RankState.FROZEN if self.frozen_on_purpose else RankState.RUNNING

    @property
    def is_at_work(self) -> bool:
        """Whether the step still waits for it."""
        return self.state is RankState.RUNNING

    @property
    def was_at_work(self) -> bool:
        """Like `is_at_work`, but it stays true when the controller ends the rank for a verdict."""
        has_ended = self.finished or self.death or self.lost or self.has_failed
        return self.takes_part and not (has_ended or self.frozen_on_purpose)

    @property
    def result(self) -> events.Finished | None:
        return self.finished or self.finished_later

    @property
    def has_failed(self) -> bool:
        """A failed subtest does not count: the rank carries on."""
        return any(raised.subtest is None for raised in self.raised)

    @property
    def frozen_on_purpose(self) -> bool:
        return self.ends_job or any(fault.kind is FaultKind.FREEZE for fault in self.fired)

    @property
    def ends_job(self) -> bool:
        """It has come to `faults.kill_job`, and stands still until all ranks are killed."""
        return any(fault.kind is FaultKind.KILL_JOB for fault in self.fired)

    @property
    def killed_on_purpose(self) -> bool:
        killed = self.death is not None and self.death.code == -signal.SIGKILL
        return killed and any(fault.kind is FaultKind.KILL for fault in self.fired)

    @property
    def struck_on_purpose(self) -> bool:
        return self.killed_on_purpose or self.frozen_on_purpose

    @property
    def exit_code(self) -> int | None:
        """To torch's test cases sys.exit(0) is a pass, and other codes end the process."""
        if self.death:
            return self.death.code
        return (self.finished.exit_code or None) if self.finished else None


@frozen
class Deadlocked:
    """The halt of ranks that can never go on, or that disagree on a call."""


@frozen
class TimedOut:
    """The halt at the step's deadline."""

    seconds: float


@frozen
class Interrupted:
    """The halt on a signal."""

    reason: str


Halt = Deadlocked | TimedOut | Interrupted
"""Why the controller ended a step before every rank had done it."""


@frozen
class Rules:
    """The rules by which one step is watched and judged."""

    activity: str = "the test"
    """Completes "rank 1 died during ..."."""
    timeout: float = 0
    timeout_source: str = "--case-timeout or the marker's `timeout`"
    check_collectives: bool = True
    sanitize: bool = False
    allowed: frozenset[str] = frozenset()
    """The kinds of finding that do not fail the step."""
    is_error: Callable[[Any], bool] | None = None
    """Tells the warnings that the user's warning filters make failures."""
    may_retry: bool = False
    has_next_phase: bool = False
    """Only then may `faults.kill_job` end the step."""
    ends_gang: bool = False
    gang_is_broken: bool = False
    """Then whatever goes wrong in a call of torch.distributed is no news."""
    ends_by_exit: bool = False
    exits_after_result: bool = False
    """As the ranks of a MultiProcessTestCase do, whose peers may count on it."""
    expected_exit_code: int | None = None
    """For a torch test case that declares one."""
    allows_any_exit: bool = False
    single_process: bool = False
    is_dry_run: bool = False
    nodes: tuple[Node, ...] = ()
    """Empty if there is only one."""

    @property
    def deadline(self) -> float:
        """The time for which a rank is held back does not count against the test."""
        return self.timeout + SKEW_SECONDS * self.sanitize

    def minds(self, aspect: Aspect | None) -> bool:
        """Whether a disagreement on that aspect of a call fails the step."""
        return aspect is not None and self.check_collectives and aspect.kind not in self.allowed

    def allows_exit(self, code: int) -> bool:
        is_due = self.ends_by_exit and code == 0
        return is_due or self.allows_any_exit or code == self.expected_exit_code

    def died_badly(self, record: RankRecord) -> bool:
        if record.death is None or record.killed_on_purpose:
            return False
        return not self.allows_exit(record.death.code)

    def may_forgive(self, raised: events.Raised) -> bool:
        """Whether the test may yet not fail, by an xfail, a retry or a gang that was broken."""
        return (
            raised.xfail_reason is not None
            or (self.may_retry and bool(raised.retry_policies))
            or (self.gang_is_broken and raised.origin is not Origin.OWN)
        )
