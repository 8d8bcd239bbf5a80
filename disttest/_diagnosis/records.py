"""What is known of each rank during one step, and how the step ended."""

from __future__ import annotations

import dataclasses
import signal
from pathlib import Path
from typing import NamedTuple

from disttest._protocol import events


@dataclasses.dataclass(frozen=True)
class Death:
    code: int
    """Negative for a signal."""
    time: float


class LogSpan(NamedTuple):
    path: Path
    start: int
    end: int


@dataclasses.dataclass
class RankRecord:
    rank: int
    finished: events.Finished | None = None
    failing: bool = False
    """It is rendering a traceback."""
    raised: list[events.Raised] = dataclasses.field(default_factory=list)
    raised_later: list[events.Raised] = dataclasses.field(default_factory=list)
    """After the controller began to stop the gang."""
    finished_later: list[events.Finished] = dataclasses.field(default_factory=list)
    exit_code_later: int | None = None
    skipped: events.Skipped | None = None
    death: Death | None = None
    """Not set for a rank that the controller ended."""
    gone: bool = False
    """Its process has ended, for whatever reason."""
    expects_failure: events.ExpectsFailure | None = None
    planned: list[events.Fault] = dataclasses.field(default_factory=list)
    fired: list[events.Fault] = dataclasses.field(default_factory=list)
    sight: events.ProbeReply | None = None
    unresponsive: bool = False
    stopped_by_signal: bool = False
    stack: str = ""
    output: str = ""
    """Shortened if huge; `log_span` has it all."""
    log_span: LogSpan | None = None

    @property
    def result(self) -> events.Finished | None:
        return self.finished or next(iter(self.finished_later), None)

    @property
    def has_failed(self) -> bool:
        """A failed subtest does not count: the rank carries on."""
        return any(raised.subtest is None for raised in self.raised)

    @property
    def frozen_on_purpose(self) -> bool:
        return any(fault.kind == "freeze" for fault in self.fired)

    @property
    def killed_on_purpose(self) -> bool:
        killed = self.death is not None and self.death.code == -signal.SIGKILL
        return killed and any(fault.kind == "kill" for fault in self.fired)

    @property
    def saw_error(self) -> bool:
        return any(source and source.saw_error for source in (self.finished, self.sight))


@dataclasses.dataclass(frozen=True)
class Deadlocked:
    pass


@dataclasses.dataclass(frozen=True)
class TimedOut:
    seconds: float


@dataclasses.dataclass(frozen=True)
class Interrupted:
    reason: str


Halt = Deadlocked | TimedOut | Interrupted
"""Why the controller ended a step although no rank had failed."""


@dataclasses.dataclass(frozen=True)
class Rules:
    """How to judge one step."""

    activity: str = "the test"
    """Completes "rank 1 died during ..."."""
    timeout: float = 0
    check_collectives: bool = True
    ends_by_exit: bool = False
    exits_after_result: bool = False
    """As the ranks of a MultiProcessTestCase do, whose peers may count on it."""
    expected_exit_code: int | None = None
    """For a torch test case that declares one."""
    allows_any_exit: bool = False
    single_process: bool = False

    def allows_exit(self, code: int) -> bool:
        if self.ends_by_exit:
            return code == 0
        return self.allows_any_exit or code == self.expected_exit_code
